"""The rule against SciPy, and seeded simulations of it. scripts/false_outcomes.py runs many more of those."""

import numpy as np
import pytest
from false_outcomes import false_share, found_share, normal_noise, outcomes
from scipy import stats

from vitmask.comparison.statistics import ERROR_RATE, Criteria, judge_outcome, pooled_estimates

MARGIN, STUDIES = 0.5, 600


def estimate(differences):
    return pooled_estimates({"arm": dict(enumerate(differences))})["arm"]


def test_two_arms_get_scipys_paired_interval():
    differences = [0.3, -0.1, 0.8, 0.2]
    found = estimate(differences).interval(0.01)
    expected = stats.ttest_1samp(differences, 0).confidence_interval(0.99)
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
    found = judge_outcome(estimate(differences), Criteria(MARGIN, 1))
    assert found.verdict == verdict
    assert (
        (found.seeds_needed or 0) > len(differences) if verdict == "inconclusive" else not found.seeds_needed
    )


def test_the_least_spread_is_that_of_a_two_way_analysis_of_variance():
    scores = np.array([[1.0, 2.1, 3.0], [1.5, 2.5, 3.4], [0.0, 2.0, 2.5], [2.0, 2.4, 4.1]])
    residuals = scores - scores.mean(0) - scores.mean(1, keepdims=True) + scores.mean()
    found = pooled_estimates({str(arm): dict(enumerate(scores[arm] - scores[0])) for arm in (1, 2, 3)})["1"]
    assert (found.deviation, found.degrees) == pytest.approx(
        ((2 * (residuals**2).sum() / 6) ** 0.5, 6 * 8 / 9)
    )


def test_an_arm_that_looks_noisier_still_gains_from_the_pool():
    arms = {str(arm): dict(enumerate(np.roll([0.2, 0.0, -0.2], arm) + arm)) for arm in range(8)}
    noisy = {0: 1.0, 1: -1.0, 2: 0.0}
    rate, found = Criteria(MARGIN, 9).error_rate(), pooled_estimates(arms | {"noisy": noisy})
    alone = pooled_estimates({"noisy": noisy})["noisy"]
    assert 2 == alone.degrees < found["noisy"].degrees < found["0"].degrees
    assert found["noisy"].half_width(rate) < alone.half_width(rate) / 2


def test_arms_may_lack_seeds():
    found = pooled_estimates({"all": {0: 1.0, 1: 2.0, 2: 4.0}, "two": {0: 1.5, 1: 2.0}, "one": {5: 1.0}})
    assert [(each.seeds, each.degrees) for each in found.values()] == [(3, 2.25), (2, 2.25), (1, 1)]


def test_two_names_for_the_same_bits_do_not_shrink_the_spread():
    top1 = np.array([[80, 81, 79], [80.3, 80.8, 79.0], [80, 81, 79], [80, 81, 79]])
    assert outcomes(top1, MARGIN)[0] == "inconclusive"


@pytest.mark.parametrize("changed", [1, 8])
def test_three_seeds_find_four_deviations_among_nine_arms(changed):
    found = found_share(normal_noise(STUDIES, 9, 3), 4, changed)
    assert stats.binomtest(round(found * STUDIES), STUDIES, 0.8, alternative="less").pvalue > 0.01


@pytest.mark.parametrize("arms", [2, 9])
@pytest.mark.parametrize("noisy", [None, 0, 1])
@pytest.mark.parametrize("margin", [0, pytest.param(100, marks=pytest.mark.slow)])
def test_false_outcomes_are_rare_with_a_noisy_arm_and_more_seeds(arms, noisy, margin):
    _, wrong = false_share(normal_noise(STUDIES, arms, 12, noisy), -margin, margin)
    assert stats.binomtest(round(wrong * STUDIES), STUDIES, ERROR_RATE, alternative="greater").pvalue > 0.01


def test_the_seeds_that_it_asks_for_settle_what_three_cannot():
    needed = judge_outcome(estimate([-0.6, 0.0, 0.6]), Criteria(MARGIN, 1)).seeds_needed
    few, enough = (
        np.mean(
            [outcomes(0.6 / 2**0.5 * top1, MARGIN) == ["equivalent"] for top1 in normal_noise(200, 2, seeds)]
        )
        for seeds in (3, 2 * needed)
    )
    assert few < 0.1 < 0.6 < enough


def test_the_arms_and_looks_share_the_error_rate():
    assert 0.99 * ERROR_RATE < 8 * sum(map(Criteria(MARGIN, 8).error_rate, range(1000))) <= ERROR_RATE
