"""A sweep's looks.json, which holds the seeds that each look at its results added.

Each look is another chance of a false outcome, so a later one is stricter.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from vitmask.atomic import atomic_write
from vitmask.comparison.runs import Run
from vitmask.errors import RunError
from vitmask.runs.directory import read_versioned

_LOOKS_FILE, _LOOKS_FORMAT = "looks.json", 1


def read_looks(sweep: Path) -> list[list[int]]:
    """The seeds that each look at a sweep added."""
    if not (path := sweep / _LOOKS_FILE).exists():
        return []
    with suppress(ValueError, KeyError, TypeError):
        return [list(map(int, seeds)) for seeds in (read_versioned(path, _LOOKS_FORMAT) or {})["seeds"]]
    raise RunError(f"{path} is damaged. Restore it, or remove it to count all seeds as one look.")


def add_look(sweep: Path, seeds: Iterable[int]) -> None:
    """Record a look with the seeds that are new. One seed alone shows nothing, so the next ones join it."""
    if not (seeds := set(seeds)):
        return
    with FileLock(sweep / ".looks.lock"):  # two commands may be adding to one sweep
        looks = read_looks(sweep)
        if new := sorted(seeds.difference(*looks)):
            looks = [looks[0] + new] if sum(map(len, looks)) == 1 else [*looks, new]
            with atomic_write(sweep / _LOOKS_FILE) as file:
                file.write(json.dumps({"format": _LOOKS_FORMAT, "seeds": looks}).encode() + b"\n")


def look_of(run: Run) -> int:
    """The number of the look that added a run's seed to its sweep."""
    sweep = next(
        (folder for folder in run.path.absolute().parents if (folder / _LOOKS_FILE).exists()), run.path
    )
    looks = read_looks(sweep)
    return next((number for number, seeds in enumerate(looks, start=1) if run.seed in seeds), len(looks) + 1)
