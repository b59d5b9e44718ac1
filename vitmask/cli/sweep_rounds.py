"""A sweep from its first jobs to its comparison, with the seeds that `sweep.max_seeds` adds in between."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from vitmask.cli.commands.compare import present_sweep
from vitmask.cli.overrides import CommandLine
from vitmask.comparison.looks import add_look, read_looks
from vitmask.comparison.verdicts import Comparison, compare
from vitmask.errors import RunError
from vitmask.runs.commands import key_of
from vitmask.runs.directory import RunDirectory
from vitmask.terminal import say, some_of, warn

_FEWEST_SEEDS = 3  # two would spend the first look, and its share of the error rate, on almost nothing


def conclude(
    directory: Path, line: CommandLine, max_seeds: int | None, run_jobs: Callable[[CommandLine], None]
) -> None:
    """After the jobs that were typed: double the seeds while an outcome is open, then give the answers."""

    def run_seeds(seeds: list[int]) -> None:
        kept = [part for part in line.overrides if key_of(part) not in ("seed", "hydra.sweep.dir")]
        added = [f"seed={','.join(map(str, seeds))}", f"hydra.sweep.dir={directory}"]
        run_jobs(replace(line, flags=line.flags | {"-m": None}, overrides=[*kept, *added]))

    finished = _finished_seeds(directory)
    if max_seeds and finished and not read_looks(directory):
        add_look(directory, [*finished, *_more(list(finished), min(max_seeds, _FEWEST_SEEDS))])
    add_look(directory, finished)
    if max_seeds and finished:  # seeds that were planned, here or before a stop, come before any look
        planned = read_looks(directory)[-1]
        if lacking := [seed for seed in planned if finished[seed] < max(finished.values())]:
            run_seeds(lacking)
    while (comparison := _comparison(directory)) is not None:
        seeds = [seed for look in read_looks(directory) for seed in look]
        is_open = [verdict.name for verdict in comparison.verdicts if verdict.can_settle]
        if not max_seeds or not is_open or len(seeds) >= max_seeds:
            present_sweep(comparison, directory)
            return
        add_look(directory, more := _more(seeds, min(max_seeds, 2 * len(seeds))))
        say(f"\nStill open after {len(seeds)} seeds: {some_of(is_open)}. Adding {len(more)}.", "bold")
        run_seeds(more)


def _more(seeds: list[int], total: int) -> list[int]:
    return [max(seeds) + 1 + number for number in range(total - len(seeds))]


def _finished_seeds(directory: Path) -> Counter[int]:
    """How many runs have finished with each seed."""
    seeds: Counter[int] = Counter()
    for file in directory.rglob("run.json"):
        with suppress(RunError):
            if (record := RunDirectory(file.parent).read())["status"] == "finished":
                seeds[record["config"]["seed"]] += 1
    return seeds


def _comparison(directory: Path) -> Comparison | None:
    try:
        return compare([directory])
    except RunError as error:
        warn(f"The sweep has no comparison. {error}")
        return None
