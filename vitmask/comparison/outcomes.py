"""Does it train as well? One group's paired differences, with the spread that each is judged by."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from vitmask.comparison.grouping import Group
from vitmask.comparison.numerics import Numerics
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
from vitmask.settings.keys import flatten

_CHANCE_DEVIATIONS = 3  # of counting right guesses, within which a score is still chance
_EARLY_STEPS = 5  # training has not amplified rounding yet
_WATCHED_FACTS = {
    "steps": "number of steps differs",
    "optimizer": "optimiser differs",
    "start.fingerprint": "first weights or batch differ",
}


@dataclass(frozen=True)
class Criteria:
    """What all the outcomes of one comparison share."""

    margin: float
    comparisons: int
    look: int


def judge_outcomes(
    group: Group, numerics: Mapping[str, Numerics], criteria: Criteria
) -> dict[str, tuple[Outcome, Difference | None]]:
    """The outcome in top-1 and the difference in validation loss, for each backend that has a pair."""
    pool = exchangeable(group, numerics)
    spreads = {metric: _pooled(group, pool, metric) for metric in ("val/top1", "val/loss")}

    def spread_for(backend: str, metric: str) -> tuple[float, Spread | None]:
        """The least spread, and the pooled one. Any other backend rounds too, so it is no steadier."""
        pooled = spreads[metric]
        return (0.0, pooled) if backend in pool else (pooled.deviation if pooled else 0.0, None)

    outcomes = {}
    for backend, runs in group.runs.items():
        if not (pairs := group.pairs(backend)):
            continue
        # Accuracy moves in whole images, so equal differences are luck and not proof of no spread.
        one_image = 100 / (pairs[0][0].final.get("val/count") or math.inf) / math.sqrt(6)
        least, pooled = spread_for(backend, "val/top1")
        differences = _differences(pairs, "val/top1")
        top1 = judge_outcome(
            differences,
            criteria.margin,
            criteria.comparisons,
            max(least, one_image),
            pooled=pooled,
            look=criteria.look,
        )
        if any(run.diverged for run in runs) or learned_nothing(pairs):
            top1 = replace(top1, verdict="inconclusive", seeds_needed=None)
        least, pooled = spread_for(backend, "val/loss")
        losses, rate = _differences(pairs, "val/loss"), error_rate_at(criteria.look)
        loss = (
            interval(losses, criteria.comparisons, least, pooled=pooled, error_rate=rate) if losses else None
        )
        outcomes[backend] = top1, loss
    return outcomes


def exchangeable(group: Group, numerics: Mapping[str, Numerics]) -> list[str]:
    """The baseline, and the backends that differ from it by rounding alone."""
    if (baseline := group.baseline) is None:
        return []
    first = group.runs[baseline][0]

    def is_alike(backend: str) -> bool:
        run = group.runs[backend][0]
        if run.tuning != first.tuning or other_difference(group.pairs(backend)):
            return False
        is_control = run.is_control and first.attention["name"] == "sdpa"
        are_softmax = numerics[backend].is_softmax and numerics[baseline].is_softmax
        return is_control or (are_softmax and not run.has_attention_dropout)  # each kernel draws its own

    return [backend for backend in group.runs if backend == baseline or is_alike(backend)]


def other_difference(pairs: list[tuple[Run, Run]]) -> str | None:
    """What sets watched runs apart besides their attention. The trainer's runs are grouped by all of it."""
    for ours, theirs in pairs if pairs and pairs[0][0].is_watched else ():
        for key, what in _WATCHED_FACTS.items():
            if flatten(ours.record).get(key) != flatten(theirs.record).get(key):
                return f"its {what}"
        steps = np.intersect1d(ours.steps, theirs.steps)
        steps = steps[steps <= _EARLY_STEPS]
        tolerance = 1e-3 if ours.record["precision"] == theirs.record["precision"] == "32" else 2e-2
        if not np.allclose(ours.losses_at(steps), theirs.losses_at(steps), rtol=tolerance):
            return "its first losses differ by more than rounding"
    return None


def learned_nothing(pairs: list[tuple[Run, Run]]) -> bool:
    return bool(pairs) and all(at_chance(list(runs)) for runs in zip(*pairs, strict=True))


def at_chance(runs: list[Run]) -> bool:
    """Whether these finished runs score no better than guessing does."""
    top1 = fmean(run.final["val/top1"] for run in runs)
    if runs[0].is_watched and top1 <= 1:  # or it was logged as a fraction
        return True
    if not (classes := runs[0].record["data"].get("classes")):
        return False
    chance, images = 1 / classes, runs[0].final.get("val/count") or 1000
    return top1 / 100 <= chance + _CHANCE_DEVIATIONS * math.sqrt(chance * (1 - chance) / images)


def _pooled(group: Group, pool: list[str], metric: str) -> Spread | None:
    # Two names for the very same bits are one backend, or their agreement would pass for a small spread.
    distinct = {repr([run.final for run in group.finished(name).values()]): name for name in pool}
    scores = [
        {seed: run.final[metric] for seed, run in group.finished(name).items() if run.has(metric)}
        for name in distinct.values()
    ]
    return pooled_spread(scores) if sum(map(bool, scores)) > 1 else None


def _differences(pairs: list[tuple[Run, Run]], metric: str) -> list[float]:
    return [a.final[metric] - b.final[metric] for a, b in pairs if a.has(metric) and b.has(metric)]
