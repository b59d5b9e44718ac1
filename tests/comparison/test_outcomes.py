"""Seeded simulations of whole groups, through the code that `compare` uses."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from vitmask.comparison.arms import Group, keep_best
from vitmask.comparison.outcomes import Criteria, judge_outcomes
from vitmask.comparison.runs import Run
from vitmask.comparison.statistics import ERROR_RATE

MARGIN = 0.5
NAMES = ["sdpa", "reference", "masked_safe", "control", "gated"]
EVIDENCE = {name: SimpleNamespace(is_softmax=name != "gated") for name in NAMES}
TRIALS = [500, pytest.param(10_000, marks=pytest.mark.slow)]
RECORD = {"status": "finished", "kind": "train", "result": {}, "first_step": 0}
RECORD |= {"steps": 1, "last_step": 1, "data": {"classes": 10, "fingerprint": {}}}
RECORD |= dict.fromkeys(("validated_step", "non_finite", "model_source"))


@pytest.fixture(autouse=True)
def _only_the_statistics(monkeypatch):
    """Comparing starts and estimating seeds change no verdict here, and would take much of the time."""
    monkeypatch.setattr("vitmask.comparison.outcomes.find_mismatch", lambda pairs: None)
    monkeypatch.setattr("vitmask.comparison.statistics.MAX_SEEDS", 3)


def run_of(name, seed, top1, lr=0.1):
    config = {"seed": seed, "attention": {"name": name}, "optim": {"lr": lr}}
    final = {"step": 1, "val/top1": top1, "val/count": 50_000}
    path, no_steps = Path(f"{name}-{seed}-{lr}"), np.empty(0, int)
    return Run(path, RECORD | {"config": config}, no_steps, no_steps, [final], [], [])


def verdicts(top1, look=1):
    """`top1` is (backends, seeds)."""
    runs = {
        name: [run_of(name, *cell) for cell in enumerate(row)]
        for name, row in zip(NAMES, top1.tolist(), strict=False)
    }
    found = judge_outcomes(Group("", runs, "sdpa"), EVIDENCE, Criteria(MARGIN, len(runs) - 1, look))
    return {name: outcome.verdict for name, (outcome, _) in found.items()}


def draws(trials, noise, seeds):
    rng = np.random.default_rng(0)
    return (
        rng.normal(80, 1, (trials, 1, seeds))
        + rng.normal(size=(trials, len(noise), seeds)) * np.array(noise)[:, None]
    )


def assert_rare(wrong):
    assert stats.binomtest(sum(wrong), len(wrong), ERROR_RATE, alternative="greater").pvalue > 0.01
    print(f"false outcomes: {np.mean(wrong):.1%}")


@pytest.mark.parametrize("trials", TRIALS)
def test_four_alike_backends_settle_on_three_seeds(trials):
    found = [verdict for top1 in draws(trials, [0.12] * 4, 3) for verdict in verdicts(top1).values()]
    print(f"equivalent: {found.count('equivalent') / len(found):.1%}")
    assert found.count("equivalent") >= 0.75 * len(found)


@pytest.mark.parametrize("trials", TRIALS)
@pytest.mark.parametrize(
    ("noise", "truth", "false"),
    [
        ([1.0] * 4, 0, {"better", "worse"}),
        ([0.12] * 4, -MARGIN, {"better", "equivalent"}),
        ([0.12] * 4 + [0.48], 0, {"better", "worse"}),
        ([0.05] * 4 + [0.2], -MARGIN, {"better", "equivalent"}),
    ],
)
def test_false_outcomes_are_rare_with_equal_spreads_or_one_noisy_variant(trials, noise, truth, false):
    top1 = draws(trials, noise, 3)
    top1[:, 1:] += truth
    assert_rare([bool(false & set(verdicts(each).values())) for each in top1])


@pytest.mark.parametrize("trials", TRIALS)
@pytest.mark.parametrize("noise", [[2.0] * 2, pytest.param([0.5] * 4 + [2.0], marks=pytest.mark.slow)])
def test_and_when_seeds_are_added_until_it_settles(trials, noise):
    def settled(top1):
        for look, seeds in enumerate((3, 6, 12, 24), start=1):
            if "inconclusive" not in (found := set(verdicts(top1[:, :seeds], look).values())):
                break
        return found

    assert_rare([bool({"better", "worse"} & settled(top1)) for top1 in draws(trials, noise, 24)])


def test_two_names_for_the_same_bits_do_not_shrink_the_spread():
    top1 = np.array([[80, 81, 79], [80.3, 80.8, 79.0], [80, 81, 79], [80, 81, 79]])
    assert verdicts(top1)["reference"] == "inconclusive"


def test_best_of_does_not_flatter_the_backend_with_more_tries():
    gaps = []
    for top1 in draws(60, [1.0] * 9, 3):
        tries = [("sdpa", 0.1), *(("gated", lr) for lr in range(1, 9))]
        runs = [
            run_of(name, *cell, lr)
            for (name, lr), row in zip(tries, top1, strict=True)
            for cell in enumerate(row)
        ]
        kept, _ = keep_best(runs, "optim.lr")
        gaps.append(np.mean([run.final["val/top1"] * (2 if run.title == "gated" else -2) for run in kept]))
    assert abs(np.mean(gaps)) < 0.35  # choosing on the same seeds would give 0.8
