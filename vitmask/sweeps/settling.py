"""Settling a sweep: comparing its runs, and adding seeds while an outcome is open (`sweep.max_seeds`)."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from vitmask.comparison.looks import add_look, read_looks
from vitmask.comparison.verdicts import Comparison, compare
from vitmask.errors import RunError
from vitmask.runs.directory import RunDirectory
from vitmask.terminal import say, some_of, warn

_FEWEST_SEEDS = 3  # two would spend the first look, and its share of the error rate, on almost nothing


def settle(
    directory: Path, max_seeds: int | None, run_seeds: Callable[[list[int]], None]
) -> Comparison | None:
    """The sweep's last comparison, or None with a warning if its runs allow none.

    Args:
        directory: The sweep, after the jobs that were typed.
        max_seeds: Double the seeds while an outcome is open, up to this many. None adds no seeds.
        run_seeds: Runs the sweep's jobs with those seeds.
    """
    finished = _finished_seeds(directory)
    if max_seeds and finished and not read_looks(directory):
        add_look(directory, [*finished, *_next_seeds(list(finished), min(max_seeds, _FEWEST_SEEDS))])
    add_look(directory, finished)
    if max_seeds and finished:  # seeds that were planned, here or before a stop, come before any look
        planned = read_looks(directory)[-1]
        if lacking := [seed for seed in planned if finished[seed] < max(finished.values())]:
            run_seeds(lacking)
    while True:
        try:
            comparison = compare([directory])
        except RunError as error:
            warn(f"The sweep has no comparison. {error}")
            return None
        seeds = [seed for look in read_looks(directory) for seed in look]
        still_open = [verdict.name for verdict in comparison.verdicts if verdict.can_settle]
        if not max_seeds or not still_open or len(seeds) >= max_seeds:
            return comparison
        add_look(directory, more := _next_seeds(seeds, min(max_seeds, 2 * len(seeds))))
        say(f"\nStill open after {len(seeds)} seeds: {some_of(still_open)}. Adding {len(more)}.", "bold")
        run_seeds(more)


def _next_seeds(seeds: list[int], total: int) -> list[int]:
    """The new seeds that bring `seeds` up to `total`."""
    return [max(seeds) + 1 + number for number in range(total - len(seeds))]


def _finished_seeds(directory: Path) -> Counter[int]:
    """How many runs have finished with each seed."""
    seeds: Counter[int] = Counter()
    for file in directory.rglob("run.json"):
        with suppress(RunError):
            if (record := RunDirectory(file.parent).read())["status"] == "finished":
                seeds[record["config"]["seed"]] += 1
    return seeds
