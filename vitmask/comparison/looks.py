"""A sweep's looks: the batches of seeds after which it was compared, kept in its looks.json.

Each look at the data is another chance of a false outcome, so a later one must be stricter.
"""

import json
from collections.abc import Iterable
from pathlib import Path

from vitmask.atomic import atomic_write
from vitmask.errors import RunError

FORMAT = 1
_FILE = "looks.json"


def read_looks(sweep: Path) -> list[list[int]]:
    """The seeds that each look added."""
    if not (path := sweep / _FILE).exists():
        return []
    try:
        content = json.loads(path.read_bytes())
        version, looks = int(content["format"]), [list(map(int, seeds)) for seeds in content["seeds"]]
    except (ValueError, KeyError, TypeError):
        raise RunError(
            f"{path} is damaged. Restore it, or remove it to count all seeds as one look."
        ) from None
    if version > FORMAT:
        raise RunError(f"{path} has format {version}, and this vitmask reads {FORMAT}. Upgrade vitmask.")
    return looks


def add_look(sweep: Path, seeds: Iterable[int]) -> None:
    """Note those of the seeds that are new. One seed alone shows nothing, so the next ones join it."""
    looks = read_looks(sweep)
    if not (new := sorted(set(seeds).difference(*looks))):
        return
    looks = [looks[0] + new] if sum(map(len, looks)) == 1 else [*looks, new]
    with atomic_write(sweep / _FILE) as file:
        file.write(json.dumps({"format": FORMAT, "seeds": looks}).encode() + b"\n")


def look_of(run: Path, seed: int) -> int:
    sweep = next((folder for folder in run.absolute().parents if (folder / _FILE).exists()), run)
    looks = read_looks(sweep)
    return next((number for number, seeds in enumerate(looks, start=1) if seed in seeds), len(looks) + 1)
