from collections import Counter

import numpy as np
import pytest
from scipy import stats

from vitmask.comparison.statistics import ERROR_RATE, error_rate_at, interval, judge_outcome, pooled_spread

MARGIN, TRIALS = 0.5, 2000


def test_the_interval_is_scipys():
    differences = [0.3, -0.1, 0.8, 0.2]
    for comparisons in (1, 4):
        found = interval(differences, comparisons)
        expected = stats.ttest_1samp(differences, 0).confidence_interval(1 - ERROR_RATE / comparisons)
        assert (found.low, found.high) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("differences", "verdict"),
    [
        ([30.0], "inconclusive"),
        ([0.0], "inconclusive"),
        ([0.1, 0.12, 0.11], "equivalent"),
        ([2.0, 2.2, 2.1], "better"),
        ([-2.0, -2.2, -2.1], "worse"),
        ([1.0, -1.0, 0.3], "inconclusive"),
    ],
)
def test_verdicts(differences, verdict):
    found = judge_outcome(differences, MARGIN)
    assert found.verdict == verdict
    assert (
        (found.seeds_needed or 0) > len(differences)
        if verdict == "inconclusive"
        else found.seeds_needed is None
    )


def simulate(truth, seeds, backends, noise, images=1000):
    """Each trial's verdicts. Backends share the baseline's noise, and accuracy moves in whole images."""
    rng = np.random.default_rng(0)
    top1 = rng.normal(0, noise, (TRIALS, 1 + backends, seeds)) + rng.normal(80, 1, (TRIALS, 1, seeds))
    top1[:, 1:] += truth
    top1 = np.round(top1 * images / 100) * 100 / images
    one_image = 100 / images / 6**0.5
    return [
        {judge_outcome(d, MARGIN, backends, one_image).verdict for d in (t[1:] - t[0]).tolist()} for t in top1
    ]


@pytest.mark.parametrize(
    ("seeds", "backends", "noise"),
    [
        (2, 1, 0.3),
        (3, 2, 0.03),
        pytest.param(3, 4, 0.3, marks=pytest.mark.slow),
        pytest.param(8, 3, 0.3, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(("truth", "false"), [(0, {"better", "worse"}), (-MARGIN, {"better", "equivalent"})])
def test_false_verdicts_stay_at_the_stated_rate(seeds, backends, noise, truth, false):
    wrong = sum(bool(verdicts & false) for verdicts in simulate(truth, seeds, backends, noise))
    assert stats.binomtest(wrong, TRIALS, ERROR_RATE, alternative="greater").pvalue > 0.01


def test_more_seeds_settle_what_three_cannot():
    needed = judge_outcome([-0.6, 0.0, 0.6], MARGIN).seeds_needed
    settled = Counter(verdict for (verdict,) in simulate(0, 2 * needed, 1, noise=0.6 / 2**0.5))
    assert settled["equivalent"] > 0.6 * TRIALS
    assert (
        Counter(verdict for (verdict,) in simulate(0, 3, 1, noise=0.6 / 2**0.5))["equivalent"] < 0.1 * TRIALS
    )


def test_the_pooled_spread_is_that_of_a_two_way_analysis_of_variance():
    scores = np.random.default_rng(0).normal(size=(4, 3))
    residuals = scores - scores.mean(0) - scores.mean(1, keepdims=True) + scores.mean()
    found = pooled_spread([dict(enumerate(row)) for row in scores])
    assert found == pytest.approx(((2 * (residuals**2).sum() / 6) ** 0.5, 6))
    assert pooled_spread([{0: 1.0, 1: 2.0, 2: 4.0}, {0: 1.5, 1: 2.0}, {0: 1.0}]).degrees == 1


def test_the_looks_share_the_error_rate():
    assert 0.99 * ERROR_RATE < sum(map(error_rate_at, range(1, 1000))) <= ERROR_RATE
