"""The statistics behind an outcome: t-intervals on the differences between runs that share a seed.

Three pairs say little about their own spread, so arms pool it. docs/comparing.md has the rule's error rates.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, stdtrit

ERROR_RATE = 0.05  # the chance of any false outcome, over all the arms and looks of one comparison
ASSUMED_SPREAD = 0.5  # top-1 points; used only to guess the seeds needed from a single pair
MAX_SEEDS = 1000
_FIRST_LOOK = 0.8  # its share of the error rate
_NOISY_BY_CHANCE = 0.025  # how often an arm that is like the others is taken to be noisier

Differences = Mapping[int, float]  # an arm's score less the baseline's, by seed


@dataclass(frozen=True)
class Difference:
    """A mean difference, and the ends of its interval."""

    mean: float
    low: float | None  # None with one seed
    high: float | None

    def verdict(self, margin: float) -> str:
        """Its outcome, if higher is better. A settled one is false only if the interval misses the truth."""
        if self.low is None or self.high is None:
            return "inconclusive"
        if -margin < self.low and self.high < margin:
            return "equivalent"
        return "better" if self.low > 0 else "worse" if self.high < 0 else "inconclusive"


@dataclass(frozen=True)
class Outcome:
    """Whether an arm trains as well as the baseline, and the difference that says so."""

    verdict: str  # equivalent, better, worse or inconclusive
    difference: Difference
    seeds_needed: int | None = None  # in all, if the mean and spread stay as they are


@dataclass(frozen=True)
class Estimate:
    """An arm's mean difference from the baseline, and how much luck there may be in it."""

    mean: float
    seeds: int
    deviation: float  # of one pair's difference
    degrees: float  # of freedom of that deviation
    shared: float = 0.0  # the median arm's difference, which may be just the baseline's luck

    def half_width(self, error_rate: float) -> float:
        degrees = self.degrees if self.seeds > 2 else 1  # two seeds cannot show that an arm is noisier
        half = float(stdtrit(degrees, 1 - error_rate / 2)) * self.deviation / math.sqrt(self.seeds)
        return math.hypot(half, self.shared) if abs(self.shared) < half else half

    def interval(self, error_rate: float) -> Difference:
        if self.seeds < 2:
            return Difference(self.mean, None, None)
        half = self.half_width(error_rate)
        return Difference(self.mean, self.mean - half, self.mean + half)


class Criteria(NamedTuple):
    """What all the outcomes of one comparison share."""

    margin: float  # the top-1 points that count as no difference
    comparisons: int  # how many arms share the error rate (Bonferroni)
    look: int = 1

    def error_rate(self, looks_later: int = 0) -> float:
        """What one arm may spend at this look. Over all arms and looks, these sum to ERROR_RATE."""
        look = self.look + looks_later
        share = _FIRST_LOOK if look == 1 else (1 - _FIRST_LOOK) / (look * (look - 1))
        return ERROR_RATE * share / self.comparisons


def pooled_estimates(arms: Mapping[str, Differences], least: float = 0.0) -> dict[str, Estimate]:
    """Each arm's estimate, with a spread that they and the baseline pool. It is never below `least`.

    The pooled variance is the residual of a two-way analysis of variance, by arm and seed. An arm or a
    baseline with a larger residual keeps that, and one with a far larger also has fewer degrees of freedom.
    """
    seeds = sorted({seed for own in arms.values() for seed in own})
    baseline = tuple((seed, 0.0) for seed in seeds)
    # Two names for the very same bits are one arm, or their agreement would pass for a small spread.
    rows = {arm: tuple(sorted(own.items())) if any(own.values()) else baseline for arm, own in arms.items()}
    distinct = [row for row in dict.fromkeys([baseline, *rows.values()]) if len(row) > 1]
    variances, pooled, degrees = _residual_variances([dict(row) for row in distinct], seeds)
    degrees *= 1 - 1 / max(len(distinct) - 1, 1) ** 2  # in a small pool, a noisier arm does not stand out
    variance_of = dict(zip(distinct, variances, strict=True))
    shared = float(np.median([fmean(dict(row).values()) for row in distinct])) if len(distinct) > 2 else 0.0

    estimates = {}
    for arm, own in arms.items():
        mean, own_degrees = fmean(own.values()), len(own) - 1
        if not own_degrees:
            estimates[arm] = Estimate(mean, 1, ASSUMED_SPREAD, 1)
            continue
        pair = [max(variance_of[row], pooled) for row in (rows[arm], baseline)]
        its_degrees = max(degrees, own_degrees)
        if max(pair) > pooled * chdtri(own_degrees, _NOISY_BY_CHANCE) / own_degrees:
            its_degrees = math.sqrt(its_degrees * own_degrees)
        estimates[arm] = Estimate(mean, len(own), max(math.sqrt(sum(pair)), least), its_degrees, shared)
    return estimates


def judge_outcome(estimate: Estimate, criteria: Criteria) -> Outcome:
    """The outcome of an estimate, and if it is open, the seeds that would settle it."""
    found, margin, seeds = estimate.interval(criteria.error_rate()), criteria.margin, estimate.seeds
    if (verdict := found.verdict(margin)) != "inconclusive":
        return Outcome(verdict, found)
    room = max(margin - abs(found.mean), abs(found.mean))  # to fit the margin, or to clear zero

    def settles(total: int) -> bool:
        looks_later = math.ceil(math.log2(total / seeds)) - (seeds == 1)  # each look doubles the seeds
        then = replace(estimate, seeds=total, degrees=estimate.degrees * (total - 1) / max(seeds - 1, 1))
        return then.half_width(criteria.error_rate(looks_later)) < room

    return Outcome(
        "inconclusive", found, next(filter(settles, range(max(seeds + 1, 3), MAX_SEEDS)), MAX_SEEDS)
    )


def _residual_variances(arms: list[Differences], seeds: list[int]) -> tuple[list[float], float, float]:
    """A run's variance in each arm and in all, less what arm and seed explain, and the degrees of freedom."""
    if len(arms) < 2:
        return [0.0] * len(arms), 0.0, 0
    table = np.array([[arm.get(seed, math.nan) for seed in seeds] for arm in arms])
    table -= np.nanmean(table, axis=1, keepdims=True)
    squares = np.nansum(np.square(table - np.nanmean(table, axis=0)), axis=1)
    own = np.array([len(arm) - 1 for arm in arms])
    degrees = int(own.sum()) - (len(seeds) - 1)
    return (squares / (degrees * own / own.sum())).tolist(), float(squares.sum()) / degrees, degrees
