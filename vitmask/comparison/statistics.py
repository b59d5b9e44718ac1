"""The statistics behind an outcome: a t-interval on the differences between runs that share a seed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

ERROR_RATE = 0.05  # the chance of any false outcome, over all the backends and looks of one comparison
ASSUMED_SPREAD = 0.5  # top-1 points; used only to guess the seeds needed from a single pair
MAX_SEEDS = 1000
_FIRST_LOOK = 0.8  # its share of the error rate


@dataclass(frozen=True)
class Difference:
    """A mean difference, and the ends of its interval."""

    mean: float
    low: float | None  # None with one seed
    high: float | None


@dataclass(frozen=True)
class Outcome:
    """Whether an arm trains as well as the baseline, and the difference that says so."""

    verdict: str  # equivalent, better, worse or inconclusive
    difference: Difference
    seeds_needed: int | None = None  # in all, if the mean and spread stay as they are


class Spread(NamedTuple):
    """The standard deviation of the difference between two runs that share a seed."""

    deviation: float
    degrees: int  # of freedom


def error_rate_at(look: int) -> float:
    """The chance of a false outcome that a look may spend. Over all looks, these sum to ERROR_RATE."""
    return ERROR_RATE * (_FIRST_LOOK if look == 1 else (1 - _FIRST_LOOK) / (look * (look - 1)))


def pooled_spread(backends: Sequence[Mapping[int, float]]) -> Spread | None:
    """The residual of a two-way analysis of variance of exchangeable backends' scores, given by seed."""
    seeds = sorted({seed for scores in backends for seed in scores})
    cells = [(row, seeds.index(seed)) for row, scores in enumerate(backends) for seed in scores]
    design = np.zeros((len(cells), len(backends) + len(seeds)))
    for line, (row, column) in zip(design, cells, strict=True):
        line[[row, len(backends) + column]] = 1
    values = np.array([value for scores in backends for value in scores.values()])
    means, _, rank, _ = np.linalg.lstsq(design, values, rcond=None)
    if (degrees := len(cells) - int(rank)) < 1:
        return None
    return Spread(math.sqrt(2 * np.square(values - design @ means).sum() / degrees), degrees)


def interval(
    differences: Sequence[float],
    comparisons: int = 1,
    least_spread: float = 0.0,
    *,
    pooled: Spread | None = None,
    error_rate: float = ERROR_RATE,
) -> Difference:
    """The t-interval of the mean, as one of `comparisons` that share the error rate (Bonferroni).

    The spread is the `pooled` one, or else that of the differences, and never below `least_spread`.
    """
    mean, seeds = fmean(differences), len(differences)
    if seeds < 2:
        return Difference(mean, None, None)
    half = _half_width(_spread(differences, least_spread, pooled), seeds, error_rate / comparisons)
    return Difference(mean, mean - half, mean + half)


def judge_outcome(
    differences: Sequence[float],
    margin: float,
    comparisons: int = 1,
    least_spread: float = 0.0,
    *,
    pooled: Spread | None = None,
    look: int = 1,
) -> Outcome:
    """The outcome of paired differences. A settled one is false only if the interval misses the truth."""
    found = interval(differences, comparisons, least_spread, pooled=pooled, error_rate=error_rate_at(look))
    if found.low is not None and found.high is not None:
        if -margin < found.low and found.high < margin:
            return Outcome("equivalent", found)
        if found.low > 0 or found.high < 0:
            return Outcome("better" if found.low > 0 else "worse", found)

    seeds, (deviation, degrees) = len(differences), _spread(differences, least_spread, pooled)
    room = max(margin - abs(found.mean), abs(found.mean))  # to fit the margin, or to clear zero

    def settles(total: int) -> bool:
        its_look = look + math.ceil(math.log2(total / seeds)) - (seeds == 1)  # each look doubles the seeds
        spread = Spread(deviation, degrees * (total - 1) // max(seeds - 1, 1))
        return _half_width(spread, total, error_rate_at(its_look) / comparisons) < room

    return Outcome(
        "inconclusive", found, next(filter(settles, range(max(seeds + 1, 3), MAX_SEEDS)), MAX_SEEDS)
    )


def _spread(differences: Sequence[float], least: float, pooled: Spread | None) -> Spread:
    own = (
        Spread(stdev(differences), len(differences) - 1)
        if len(differences) > 1
        else Spread(ASSUMED_SPREAD, 1)
    )
    deviation, degrees = pooled or own
    return Spread(max(deviation, least), degrees)


def _half_width(spread: Spread, seeds: int, error_rate: float) -> float:
    return float(stdtrit(spread.degrees, 1 - error_rate / 2)) * spread.deviation / math.sqrt(seeds)
