"""Does it train as well? A t-interval on the differences between runs that share a seed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from scipy.special import stdtrit

ERROR_RATE = 0.05  # the chance of any false outcome, over all the backends of one comparison
ASSUMED_SPREAD = 0.5  # top-1 points; used only to guess the seeds needed from a single pair
MAX_SEEDS = 1000


@dataclass(frozen=True)
class Difference:
    mean: float
    low: float | None  # None with one seed
    high: float | None


@dataclass(frozen=True)
class Outcome:
    verdict: str  # equivalent, better, worse or inconclusive
    difference: Difference
    seeds_needed: int | None = None  # in all, if the mean and spread stay as they are


def interval(differences: Sequence[float], comparisons: int = 1, least_spread: float = 0.0) -> Difference:
    mean = fmean(differences)
    if len(differences) < 2:
        return Difference(mean, None, None)
    half = _half_width(max(stdev(differences), least_spread), len(differences), comparisons)
    return Difference(mean, mean - half, mean + half)


def judge_outcome(
    differences: Sequence[float], margin: float, comparisons: int = 1, least_spread: float = 0.0
) -> Outcome:
    """Every verdict but `inconclusive` is false only if the interval misses the truth.

    `comparisons` is how many backends are being judged at once. `least_spread` can only widen the interval.
    """
    found = interval(differences, comparisons, least_spread)
    if found.low is not None and found.high is not None:
        if -margin < found.low and found.high < margin:
            return Outcome("equivalent", found)
        if found.low > 0 or found.high < 0:
            return Outcome("better" if found.low > 0 else "worse", found)
    spread = max(stdev(differences) if len(differences) > 1 else ASSUMED_SPREAD, least_spread)
    room = max(margin - abs(found.mean), abs(found.mean))  # to fit the margin, or to clear zero
    enough = (n for n in range(len(differences) + 1, MAX_SEEDS) if _half_width(spread, n, comparisons) < room)
    return Outcome("inconclusive", found, next(enough, MAX_SEEDS))


def _half_width(spread: float, seeds: int, comparisons: int) -> float:
    """Bonferroni: the comparisons share the error rate."""
    return float(stdtrit(seeds - 1, 1 - ERROR_RATE / comparisons / 2)) * spread / math.sqrt(seeds)
