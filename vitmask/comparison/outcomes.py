"""Does it train as well? Each arm's paired differences from the baseline, or why they give no outcome."""

import math
from collections.abc import Container
from dataclasses import replace
from statistics import fmean
from typing import Literal

from vitmask.comparison.arms import Group, Pair
from vitmask.comparison.runs import Run
from vitmask.comparison.statistics import (
    Criteria,
    Difference,
    Estimate,
    Outcome,
    judge_outcome,
    pooled_estimates,
)

Obstacle = Literal["unfinished", "unpaired", "other images", "diverged", "nothing learned"]

_CHANCE_DEVIATIONS = 3  # standard errors of counting right guesses, within which a score is still chance
_FAR = 5  # top-1 points from the baseline, beyond which an arm has no say in the others' spread


def judge_outcomes(
    group: Group, alike: Container[str], criteria: Criteria
) -> dict[str, tuple[Outcome, Difference | None]]:
    """The outcome in top-1 and the difference in validation loss, for each arm that has comparable pairs.

    The arms in `alike` differ from the baseline by rounding alone.
    """
    obstacles = {arm: obstacle_to(group, arm) for arm in group.arms}
    pairs = {arm: own for arm in group.arms if (own := group.pairs(arm)) and obstacles[arm] != "other images"}
    images = min((own[0][0].final.get("val/count") or math.inf for own in pairs.values()), default=math.inf)
    # Accuracy moves in whole images, so equal differences are luck and not proof of no spread.
    top1 = _estimates(pairs, alike, "val/top1", least=100 / images / math.sqrt(6))
    loss = _estimates(pairs, alike, "val/loss")
    outcomes = {}
    for arm in pairs:
        outcome = judge_outcome(top1[arm], criteria)
        if obstacles[arm]:
            outcome = replace(outcome, verdict="inconclusive", seeds_needed=None)
        outcomes[arm] = outcome, loss[arm].interval(criteria.error_rate()) if arm in loss else None
    return outcomes


def obstacle_to(group: Group, arm: str) -> Obstacle | None:
    """Why an arm other than the baseline can have no outcome, however its pairs differ."""
    if not (pairs := group.pairs(arm)):
        return "unpaired" if group.finished(arm) else "unfinished"
    for pair in pairs:
        images = [(run.inputs()["validation data"], run.final.get("val/count")) for run in pair]
        if any(len(set(facts) - {None}) > 1 for facts in zip(*images, strict=True)):
            return "other images"
    if any(run.diverged for each in (arm, group.baseline or arm) for run in group.arms[each]):
        return "diverged"
    return "nothing learned" if all(at_chance(list(runs)) for runs in zip(*pairs, strict=True)) else None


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


def _estimates(
    pairs: dict[str, list[Pair]], alike: Container[str], metric: str, least: float = 0.0
) -> dict[str, Estimate]:
    """Each arm's estimate, from the narrowest pool that it belongs to.

    Runs that only round differently stay far closer than others, and an arm that trains badly is erratic.
    """
    unlike = [arm for arm in pairs if arm not in alike]
    near = [arm for arm in unlike if abs(fmean(_differences(pairs[arm], "val/top1").values())) < _FAR]
    estimates: dict[str, Estimate] = {}
    for pool in (unlike, near, [arm for arm in pairs if arm in alike]):
        differences = {arm: own for arm in pool if (own := _differences(pairs[arm], metric))}
        estimates |= pooled_estimates(differences, least)
    return estimates


def _differences(pairs: list[Pair], metric: str) -> dict[int, float]:
    return {a.seed: a.final[metric] - b.final[metric] for a, b in pairs if a.has(metric) and b.has(metric)}
