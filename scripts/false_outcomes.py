"""How often outcomes are false, and how often a true effect is found: on normal noise, or on real runs.

python scripts/false_outcomes.py            simulates
python scripts/false_outcomes.py DIR ...    deals the baseline's runs into mock arms
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from vitmask.comparison.statistics import Criteria, pooled_estimates
from vitmask.comparison.verdicts import compare

LOOKS = (3, 6, 12, 24)  # the seeds at each


def outcomes(scores: np.ndarray, margin: float, look: int = 1) -> list[str]:
    """The outcome of each arm after the first. `scores` is (arms, seeds)."""
    differences = {
        str(arm): dict(enumerate(own)) for arm, own in enumerate((scores[1:] - scores[0]).tolist())
    }
    rate = Criteria(margin, len(differences), look).error_rate()
    return [each.interval(rate).verdict(margin) for each in pooled_estimates(differences).values()]


def false_share(studies: np.ndarray, truth: float = 0.0, margin: float = 0.0) -> tuple[float, float]:
    """The share of studies with any false outcome, at the first look and at any.

    `studies` is (studies, arms, seeds) of noise. Each arm is `truth` from the first: 0, or minus the margin.
    """
    false = {"better", "equivalent" if truth else "worse"}
    studies = studies + truth * (np.arange(studies.shape[1]) > 0)[:, None]

    def looks(scores: np.ndarray) -> Iterator[bool]:
        for look, seeds in enumerate(LOOKS, start=1):
            if seeds <= scores.shape[1]:
                yield not false.isdisjoint(outcomes(scores[:, :seeds], margin, look))

    wrong = np.array([list(looks(scores)) for scores in studies])
    return wrong[:, 0].mean(), wrong.any(axis=1).mean()


def found_share(studies: np.ndarray, effect: float, arms: int = 1) -> float:
    """How often the first look finds an effect that so many arms have."""
    studies = studies[:, :, : LOOKS[0]].copy()
    studies[:, 1 : 1 + arms] += effect
    return np.mean([outcomes(scores, 0.0)[:arms].count("better") for scores in studies]) / arms


def normal_noise(studies: int, arms: int, seeds: int, noisy: int | None = None) -> np.ndarray:
    """Runs with a standard deviation of 1, or of 4 in the arm `noisy`."""
    noise = np.random.default_rng(0).normal(size=(studies, arms, seeds))
    return noise * np.where(np.arange(arms) == noisy, 4, 1)[:, None]


def simulate(studies: int) -> None:
    for arms, changed in ((2, 1), (5, 1), (9, 1), (9, 8)):
        found = found_share(normal_noise(studies, arms, LOOKS[0]), 4, changed)
        print(f"{arms} arms, {changed} better by four deviations: found {found:.1%}")
    for arms in (2, 4, 9):
        for noisy, name in ((None, "no arm"), (1, "one arm"), (0, "the baseline")):
            noise = normal_noise(studies, arms, LOOKS[-1], noisy)
            first, later = false_share(noise)
            _, at_margin = false_share(
                noise, truth=-100, margin=100
            )  # so wide that each miss is `equivalent`
            print(f"{arms} arms, {name} noisy: false {first:.1%}, with more seeds {later:.1%}", end="")
            print(f", at the margin {at_margin:.1%}")


def deal(folders: list[Path], studies: int) -> None:
    verdicts, rng = compare(folders).verdicts, np.random.default_rng(0)
    baseline = next(verdict for verdict in verdicts if verdict.is_baseline)
    for metric in ("val/top1", "val/loss"):
        scores = np.array(baseline.scores(metric))
        deviation = scores.std(ddof=1)
        print(f"{metric}: {len(scores)} seeds of {baseline.name}, {scores.mean():.3f} ± {deviation:.3f}")
        for arms in (2, 4, 9):
            seeds = max(count for count in LOOKS if arms * count <= len(scores))
            dealt = np.array([rng.choice(scores, (arms, seeds), replace=False) for _ in range(studies)])
            (first, later), found = false_share(dealt), found_share(dealt, 4 * deviation)
            print(
                f"  {arms} mock arms: false {first:.1%}, up to {seeds} seeds {later:.1%}, found {found:.1%}"
            )
        for verdict in (verdict for verdict in verdicts if verdict.pairs):
            ours, theirs = np.array([[run.final[metric] for run in pair] for pair in verdict.pairs]).T
            paired, unpaired = (ours - theirs).std(ddof=1), np.hypot(ours.std(ddof=1), theirs.std(ddof=1))
            print(
                f"  {verdict.name}, {len(ours)} seeds: deviation {paired:.3f} paired, {unpaired:.3f} unpaired"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="*", metavar="DIR")
    parser.add_argument("--studies", type=int, default=10_000)
    args = parser.parse_args()
    if args.folders:
        deal(args.folders, args.studies)
    else:
        simulate(args.studies)


if __name__ == "__main__":
    main()
