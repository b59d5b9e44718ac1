"""Put the verdicts on every backend together."""

import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any

import numpy as np

from vitmask.comparison import DEFAULT_MARGIN
from vitmask.comparison.grouping import Group, group_runs
from vitmask.comparison.numerics import Numerics, judge_numerics
from vitmask.comparison.runs import Omission, Run, load_runs
from vitmask.comparison.statistics import ERROR_RATE, MAX_SEEDS, Difference, Outcome, interval, judge_outcome
from vitmask.errors import RunError
from vitmask.settings.keys import differing_keys, flatten
from vitmask.terminal import some_of

FORMAT = 1
_CIRCUMSTANCES = ("devices.", "versions.", "config.trainer.compile", "config.trainer.accumulate")


@dataclass(frozen=True)
class Verdict:
    """The findings on one backend in one group."""

    backend: str
    group: Group
    is_baseline: bool
    pairs: list[tuple[Run, Run]]  # its run and the baseline's
    numerics: Numerics
    top1: Outcome | None  # None without a pair
    val_loss: Difference | None

    @property
    def name(self) -> str:
        return f"{self.backend} ({self.group.title})" if self.group.title else self.backend

    @property
    def runs(self) -> list[Run]:
        return self.group.runs[self.backend]

    @property
    def outcome(self) -> str:
        return "baseline" if self.is_baseline else self.top1.verdict if self.top1 else "inconclusive"

    def final(self, metric: str) -> float | None:
        values = [run.validations[-1][metric] for run in self.runs if run.finished]
        return fmean(values) if values else None

    def speed(self, metric: str) -> float | None:
        values = [row[f"speed/{metric}"] for run in self.runs for row in run.speed]
        return (max if metric == "peak_memory_mb" else median)(values) if values else None

    def loss_gaps(self) -> tuple[np.ndarray, np.ndarray]:
        """The steps that all its pairs have, and the absolute loss gap of each pair at them."""
        length = min((len(run.steps) for pair in self.pairs for run in pair), default=0)
        gaps = np.array([abs(ours.losses[:length] - theirs.losses[:length]) for ours, theirs in self.pairs])
        return self.runs[0].steps[:0] if not self.pairs else self.pairs[0][0].steps[:length], gaps

    def largest_gap(self) -> float | None:
        gaps = self.loss_gaps()[1]
        return float(np.nanmax(gaps)) if gaps.size else None


@dataclass(frozen=True)
class Comparison:
    """Every backend's verdict, and the runs that had no part in one."""

    baseline: str
    margin: float
    groups: list[Group]
    verdicts: list[Verdict]
    omissions: list[Omission]
    notes: list[str]

    def within(self, group: Group) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.group is group]

    def explain_outcome(self, verdict: Verdict) -> str:
        if verdict.is_baseline:
            return "The others are compared with it, seed by seed."
        if verdict.top1 is None:
            return f"It has no finished run with the same seed as one of {self.baseline}."
        if diverged := _diverged(verdict.runs):
            return (
                f"{diverged} of its {len(verdict.runs)} runs went non-finite, so the rest would flatter it."
            )
        doubt = "One seed cannot tell" if len(verdict.pairs) == 1 else "The gap may be luck"
        needed = verdict.top1.seeds_needed
        more = f"{'Over' if needed == MAX_SEEDS else 'About'} {needed} seeds in all should settle it."
        return {
            "equivalent": f"Its top-1 is within {self.margin:g} points of {self.baseline}'s.",
            "better": f"Its top-1 is higher than {self.baseline}'s by more than luck explains.",
            "worse": f"Its top-1 is lower than {self.baseline}'s by more than luck explains.",
            "inconclusive": f"{doubt}. {more}",
        }[verdict.outcome]

    def plain(self) -> dict[str, Any]:
        """The content of comparison.json."""
        return {
            "format": FORMAT,
            "baseline": self.baseline,
            "margin": self.margin,
            "error_rate": ERROR_RATE,
            "backends": {verdict.name: self._plain(verdict) for verdict in self.verdicts},
            "left_out": [asdict(omission) | {"path": str(omission.path)} for omission in self.omissions],
            "notes": self.notes,
        }

    def _plain(self, verdict: Verdict) -> dict[str, Any]:
        return {
            "numerics": verdict.numerics.verdict,
            "outcome": verdict.outcome,
            "backend": verdict.backend,
            "group": verdict.group.title,
            "decided_by": {key: value for key, value in asdict(verdict.numerics).items() if key != "verdict"},
            "outcome_explanation": self.explain_outcome(verdict),
            "seeds": [run.seed for run, _ in verdict.pairs] or list(verdict.group.finished(verdict.backend)),
            "seeds_needed": verdict.top1 and verdict.top1.seeds_needed,
            "top1": verdict.final("val/top1"),
            "top1_difference": verdict.top1 and asdict(verdict.top1.difference),
            "val_loss": verdict.final("val/loss"),
            "val_loss_difference": verdict.val_loss and asdict(verdict.val_loss),
            "largest_loss_gap": verdict.largest_gap(),
            "images_per_second": verdict.speed("images_per_second"),
            "peak_memory_mb": verdict.speed("peak_memory_mb"),
            "runs": [str(run.path) for run in verdict.runs],
        }


def compare(folders: list[Path], baseline: str | None = None, margin: float = DEFAULT_MARGIN) -> Comparison:
    runs, omissions = load_runs(folders)
    if not runs:
        reasons = [f"  {omission.path}: {omission.reason}" for omission in omissions]
        raise RunError("\n".join(["There is no training run to compare:", *reasons]))
    baseline, groups, unused = group_runs(runs, baseline)
    comparisons = sum(bool(group.pairs(backend, baseline)) for group in groups for backend in group.runs)
    verdicts = [
        _judge(group, backend, baseline, margin, comparisons) for group in groups for backend in group.runs
    ]
    return Comparison(baseline, margin, groups, verdicts, omissions + unused, _notes(runs))


def _judge(group: Group, backend: str, baseline: str, margin: float, comparisons: int) -> Verdict:
    pairs, top1, val_loss = group.pairs(backend, baseline), None, None
    if pairs:
        # Accuracy moves in whole images, so equal differences are luck and not proof of no spread.
        one_image = 100 / pairs[0][0].validations[-1]["val/count"] / math.sqrt(6)
        least_spread = max(one_image, _control_spread(group, baseline, "val/top1"))
        top1 = judge_outcome(_differences(pairs, "val/top1"), margin, comparisons, least_spread)
        val_loss = interval(
            _differences(pairs, "val/loss"), comparisons, _control_spread(group, baseline, "val/loss")
        )
        if _diverged(group.runs[backend]):
            top1 = replace(top1, verdict="inconclusive", seeds_needed=None)
    return Verdict(
        backend, group, backend == baseline, pairs, judge_numerics(group.runs[backend]), top1, val_loss
    )


def _differences(pairs: list[tuple[Run, Run]], metric: str) -> list[float]:
    return [ours.validations[-1][metric] - theirs.validations[-1][metric] for ours, theirs in pairs]


def _control_spread(group: Group, baseline: str, metric: str) -> float:
    """Every backend rounds differently, so a few seeds that agree better than the control's do so by luck."""
    controls = [group.pairs(name, baseline) for name, runs in group.runs.items() if runs[0].is_control]
    return max((stdev(_differences(pairs, metric)) for pairs in controls if len(pairs) > 1), default=0.0)


def _diverged(runs: list[Run]) -> int:
    return sum(bool(run.record.get("non_finite")) for run in runs)


def _notes(runs: list[Run]) -> list[str]:
    facts = [{k: v for k, v in flatten(run.record).items() if k.startswith(_CIRCUMSTANCES)} for run in runs]
    notes = []
    if keys := [key.removeprefix("config.") for key in differing_keys(*facts)]:
        notes.append(
            f"The runs also differ in {', '.join(keys)}. That changes rounding and speed, but not the recipe."
        )
    if keys := differing_keys(*(run.callbacks() for run in runs)):
        notes.append(f"The runs also differ in {some_of(keys)}, and a callback can change what a run learns.")
    if early := [f"{run.path.name} at step {run.last_step:,}" for run in runs if run.stopped_early]:
        notes.append(f"Some runs were stopped early, and count as they were then: {some_of(early)}.")
    return notes
