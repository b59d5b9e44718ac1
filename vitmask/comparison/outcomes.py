"""Does it train as well? Each arm's paired differences from the baseline, and the spread that judges them.

Each look at a sweep's results is another chance of a false outcome, so a later one is stricter. The sweep's
looks.json keeps count: it holds the seeds that each look added.
"""

import json
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from vitmask.atomic import atomic_write
from vitmask.comparison.arms import Group, Pair
from vitmask.comparison.evidence import Evidence, find_mismatch
from vitmask.comparison.runs import Run
from vitmask.comparison.statistics import (
    Difference,
    Outcome,
    Spread,
    error_rate_at,
    interval,
    judge_outcome,
    pooled_spread,
)
from vitmask.errors import RunError
from vitmask.runs.directory import read_versioned

_CHANCE_DEVIATIONS = 3  # standard errors of counting right guesses, within which a score is still chance
_LOOKS_FILE, _LOOKS_FORMAT = "looks.json", 1


class Criteria(NamedTuple):
    """What all the outcomes of one comparison share."""

    margin: float  # the top-1 points that count as no difference
    comparisons: int  # how many arms share the error rate
    look: int


def judge_outcomes(
    group: Group, evidence: Mapping[str, Evidence], criteria: Criteria
) -> dict[str, tuple[Outcome, Difference | None]]:
    """The outcome in top-1 and the difference in validation loss, for each arm that has a pair."""
    margin, comparisons, look = criteria
    pool = _exchangeable(group, evidence)
    spreads = {metric: _pooled(group, pool, metric) for metric in ("val/top1", "val/loss")}

    def spread_for(backend: str, metric: str) -> tuple[float, Spread | None]:
        """The least spread, and the pooled one. An arm outside the pool rounds too, so it is no steadier."""
        pooled = spreads[metric]
        return (0.0, pooled) if backend in pool else (pooled.deviation if pooled else 0.0, None)

    outcomes = {}
    for backend, runs in group.arms.items():
        if not (pairs := group.pairs(backend)):
            continue
        least, pooled = spread_for(backend, "val/top1")
        # Accuracy moves in whole images, so equal differences are luck and not proof of no spread.
        least = max(least, 100 / (pairs[0][0].final.get("val/count") or math.inf) / math.sqrt(6))
        top1 = judge_outcome(
            _differences(pairs, "val/top1"), margin, comparisons, least, pooled=pooled, look=look
        )
        if any(run.diverged for run in runs) or learned_nothing(pairs):
            top1 = replace(top1, verdict="inconclusive", seeds_needed=None)
        least, pooled = spread_for(backend, "val/loss")
        losses, rate = _differences(pairs, "val/loss"), error_rate_at(look)
        loss = interval(losses, comparisons, least, pooled=pooled, error_rate=rate) if losses else None
        outcomes[backend] = top1, loss
    return outcomes


def learned_nothing(pairs: list[Pair]) -> bool:
    """Whether both an arm and the baseline score at chance level."""
    return bool(pairs) and all(at_chance(list(runs)) for runs in zip(*pairs, strict=True))


def at_chance(runs: list[Run]) -> bool:
    """Whether these finished runs score no better than guessing does."""
    top1 = fmean(run.final["val/top1"] for run in runs)
    if runs[0].is_watched and top1 <= 1:  # or the user's loop logged a fraction
        return True
    if not (classes := runs[0].record["data"]["classes"]):
        return False
    chance, images = 1 / classes, runs[0].final.get("val/count") or 1000
    return top1 / 100 <= chance + _CHANCE_DEVIATIONS * math.sqrt(chance * (1 - chance) / images)


def read_looks(sweep: Path) -> list[list[int]]:
    """The seeds that each look at a sweep added."""
    if not (path := sweep / _LOOKS_FILE).exists():
        return []
    with suppress(ValueError, KeyError, TypeError):
        return [list(map(int, seeds)) for seeds in (read_versioned(path, _LOOKS_FORMAT) or {})["seeds"]]
    raise RunError(f"{path} is damaged. Restore it, or remove it to count all seeds as one look.")


def add_look(sweep: Path, seeds: Iterable[int]) -> None:
    """Record a look with the seeds that are new. One seed alone shows nothing, so the next ones join it."""
    looks = read_looks(sweep)
    if not (new := sorted(set(seeds).difference(*looks))):
        return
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


def _exchangeable(group: Group, evidence: Mapping[str, Evidence]) -> list[str]:
    """The baseline, and the arms that differ from it by rounding alone."""
    if (baseline := group.baseline) not in group.arms:
        return []
    first = group.arms[baseline][0]

    def is_alike(backend: str) -> bool:
        run = group.arms[backend][0]
        if run.tuning != first.tuning or find_mismatch(group.pairs(backend)):
            return False
        if run.is_control and first.config["attention"]["name"] == "sdpa":
            return True
        # With attention dropout, kernels drop different weights, which is more than rounding.
        return evidence[backend].is_softmax and evidence[baseline].is_softmax and not run.attention_dropout

    return [backend for backend in group.arms if backend == baseline or is_alike(backend)]


def _pooled(group: Group, pool: list[str], metric: str) -> Spread | None:
    # Two names for the very same bits are one backend, or their agreement would pass for a small spread.
    distinct = {repr([run.final for run in group.finished(name).values()]): name for name in pool}
    scores = [
        {seed: run.final[metric] for seed, run in group.finished(name).items() if run.has(metric)}
        for name in distinct.values()
    ]
    return pooled_spread(scores) if sum(map(bool, scores)) > 1 else None


def _differences(pairs: list[Pair], metric: str) -> list[float]:
    return [a.final[metric] - b.final[metric] for a, b in pairs if a.has(metric) and b.has(metric)]
