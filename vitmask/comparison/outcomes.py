"""Does it train as well? Each arm's paired differences from the baseline, or why they give no outcome."""

import math
from collections.abc import Container
from dataclasses import replace
from statistics import fmean
from typing import Literal, NamedTuple

from vitmask.comparison.arms import Group, Pair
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

Obstacle = Literal["unfinished", "unpaired", "other images", "diverged", "nothing learned"]

_CHANCE_DEVIATIONS = 3  # standard errors of counting right guesses, within which a score is still chance


class Criteria(NamedTuple):
    """What all the outcomes of one comparison share."""

    margin: float  # the top-1 points that count as no difference
    comparisons: int  # how many arms share the error rate
    look: int


def judge_outcomes(
    group: Group, alike: Container[str], criteria: Criteria
) -> dict[str, tuple[Outcome, Difference | None]]:
    """The outcome in top-1 and the difference in validation loss, for each arm that has comparable pairs.

    The arms in `alike` differ from the baseline by rounding alone.
    """
    margin, comparisons, look = criteria
    pool = [arm for arm in group.arms if arm == group.baseline or arm in alike]
    spreads = {metric: _pooled(group, pool, metric) for metric in ("val/top1", "val/loss")}

    def spread_for(backend: str, metric: str) -> tuple[float, Spread | None]:
        pooled = spreads[metric]
        return (0.0, pooled) if backend in pool else (pooled.deviation if pooled else 0.0, None)

    outcomes = {}
    for backend in group.arms:
        if not (pairs := group.pairs(backend)) or (obstacle := obstacle_to(group, backend)) == "other images":
            continue
        least, pooled = spread_for(backend, "val/top1")
        # Accuracy moves in whole images, so equal differences are luck and not proof of no spread.
        least = max(least, 100 / (pairs[0][0].final.get("val/count") or math.inf) / math.sqrt(6))
        top1 = judge_outcome(
            _differences(pairs, "val/top1"), margin, comparisons, least, pooled=pooled, look=look
        )
        if obstacle:
            top1 = replace(top1, verdict="inconclusive", seeds_needed=None)
        least, pooled = spread_for(backend, "val/loss")
        losses, rate = _differences(pairs, "val/loss"), error_rate_at(look)
        loss = interval(losses, comparisons, least, pooled=pooled, error_rate=rate) if losses else None
        outcomes[backend] = top1, loss
    return outcomes


def obstacle_to(group: Group, arm: str) -> Obstacle | None:
    """Why an arm other than the baseline can have no outcome, however its pairs differ."""
    if not (pairs := group.pairs(arm)):
        return "unpaired" if group.finished(arm) else "unfinished"
    for pair in pairs:
        images = [(run.inputs()["validation data"], run.final.get("val/count")) for run in pair]
        if any(len(set(facts) - {None}) > 1 for facts in zip(*images, strict=True)):
            return "other images"
    if any(run.diverged for run in group.arms[arm]):
        return "diverged"
    return "nothing learned" if learned_nothing(pairs) else None


def learned_nothing(pairs: list[Pair]) -> bool:
    """Whether both an arm and the baseline score at chance level."""
    return bool(pairs) and all(at_chance(list(runs)) for runs in zip(*pairs, strict=True))


def at_chance(runs: list[Run]) -> bool:
    """Whether these finished runs score no better than guessing does, or than always naming one class."""
    score, data = fmean(run.final["val/top1"] for run in runs) / 100, runs[0].record["data"]
    images = runs[0].final.get("val/count") or 1000

    def luck(share: float) -> float:
        return _CHANCE_DEVIATIONS * math.sqrt(share * (1 - share) / images)

    if runs[0].is_watched and score <= 0.01:  # or the user's loop logged a fraction
        return True
    if (classes := data["classes"]) and score <= 1 / classes + luck(1 / classes):
        return True
    if largest := data["largest_class"]:  # on few images, luck alone would reach a perfect score
        return score <= largest + min(luck(largest), (1 - largest) / 10)
    # Where that share is not recorded, such a model shows by a score that neither seed nor training moves.
    scores = [row["val/top1"] for run in runs for row in run.validations]
    return len(scores) >= 2 * len(runs) > 2 and len(set(scores)) == 1 and score < 1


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
