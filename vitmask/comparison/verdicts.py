"""Put the verdicts on every backend together."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median, stdev

import numpy as np

from vitmask.comparison import DEFAULT_MARGIN
from vitmask.comparison.best_of import keep_best
from vitmask.comparison.grouping import Group, group_runs
from vitmask.comparison.looks import look_of
from vitmask.comparison.numerics import Numerics, judge_group
from vitmask.comparison.outcomes import Criteria, judge_outcomes, learned_nothing
from vitmask.comparison.runs import Omission, Run, load_runs
from vitmask.comparison.statistics import MAX_SEEDS, Difference, Outcome
from vitmask.errors import RunError
from vitmask.settings.keys import differing_keys, flatten
from vitmask.terminal import some_of

_CIRCUMSTANCES = ("devices.", "versions.", "config.trainer.compile", "config.trainer.accumulate")


@dataclass(frozen=True)
class Verdict:
    """The findings on one backend in one group."""

    backend: str
    group: Group
    numerics: Numerics
    top1: Outcome | None = None  # None without a pair
    val_loss: Difference | None = None

    @property
    def name(self) -> str:
        return f"{self.backend} ({self.group.title})" if self.group.title else self.backend

    @property
    def label(self) -> str:
        """The backend, with the value that `--best-of` chose for it."""
        tuning = self.runs[0].tuning
        return self.backend + (
            f" at {tuning.key}={tuning.value}" if tuning and tuning.value is not None else ""
        )

    @property
    def runs(self) -> list[Run]:
        return self.group.runs[self.backend]

    @property
    def pairs(self) -> list[tuple[Run, Run]]:
        """Its run and the baseline's, for each seed."""
        return self.group.pairs(self.backend)

    @property
    def is_baseline(self) -> bool:
        return self.backend == self.group.baseline

    @property
    def outcome(self) -> str:
        return "baseline" if self.is_baseline else self.top1.verdict if self.top1 else "inconclusive"

    @property
    def can_settle(self) -> bool:
        """Whether it is inconclusive, and more seeds would help."""
        return self.top1 is not None and self.top1.seeds_needed is not None

    @property
    def error(self) -> str | None:
        """What it crashed with, if none of its runs finished."""
        errors = [run.record.get("error", "") for run in self.runs if run.failed]
        return errors[0] if errors and not self.group.finished(self.backend) else None

    @property
    def parameters(self) -> int | None:
        return self.runs[0].record.get("parameters")

    def scores(self, metric: str) -> list[float]:
        return [run.final[metric] for run in self.runs if run.finished and run.has(metric)]

    def final(self, metric: str) -> float | None:
        return fmean(scores) if (scores := self.scores(metric)) else None

    def deviation(self, metric: str) -> float | None:
        return stdev(scores) if len(scores := self.scores(metric)) > 1 else None

    def speed(self, metric: str) -> float | None:
        values = [
            value
            for run in self.runs
            for row in run.speed
            if (value := row.get(f"speed/{metric}")) is not None
        ]
        return (max if metric == "peak_memory_mb" else median)(values) if values else None

    def probed(self, figure: str) -> float | None:
        """The largest value that a probe measured."""
        sites = (site for run in self.runs for row in run.probes for site in row["sites"].values())
        return max((site[figure] for site in sites if site.get(figure) is not None), default=None)

    def loss_gaps(self) -> tuple[np.ndarray, np.ndarray]:
        """The steps that all its pairs have, and the absolute loss gap of each pair at them."""
        steps = self.pairs[0][0].steps if self.pairs else self.runs[0].steps[:0]
        for run in (run for pair in self.pairs for run in pair):
            steps = np.intersect1d(steps, run.steps, assume_unique=True)
        gaps = [abs(ours.losses_at(steps) - theirs.losses_at(steps)) for ours, theirs in self.pairs]
        return steps, np.array(gaps)

    def largest_gap(self) -> float | None:
        gaps = self.loss_gaps()[1]
        return float(np.nanmax(gaps)) if gaps.size else None


@dataclass(frozen=True)
class Comparison:
    """Every backend's verdict, best first, and the runs that had no part in one."""

    baseline: str | None  # None if every backend crashed
    margin: float
    look: int
    groups: list[Group]
    verdicts: list[Verdict]
    omissions: list[Omission]
    notes: list[str]

    def within(self, group: Group) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.group is group]

    def baseline_of(self, verdict: Verdict) -> Verdict | None:
        return next((other for other in self.within(verdict.group) if other.is_baseline), None)

    def explain_outcome(self, verdict: Verdict) -> str:
        baseline = verdict.group.baseline
        if verdict.is_baseline:
            return "The others are compared with it, seed by seed."
        if verdict.top1 is None:
            if not verdict.group.finished(verdict.backend):
                return "It has no finished run with a val/top1."
            return f"It has no finished run with the same seed as one of {baseline}."
        if diverged := sum(run.diverged for run in verdict.runs):
            return (
                f"{diverged} of its {len(verdict.runs)} runs went non-finite, so the rest would flatter it."
            )
        if learned_nothing(verdict.pairs):
            return f"Nothing was learned: it and {baseline} both score at chance level."
        doubt = "One seed cannot tell" if len(verdict.pairs) == 1 else "The gap may be luck"
        needed = verdict.top1.seeds_needed
        more = f"{'Over' if needed == MAX_SEEDS else 'About'} {needed} seeds in all should settle it"
        how = "" if verdict.runs[0].is_watched else ", and sweep.max_seeds adds them"
        return {
            "equivalent": f"Its top-1 is within {self.margin:g} points of {baseline}'s.",
            "better": f"Its top-1 is higher than {baseline}'s by more than luck explains.",
            "worse": f"Its top-1 is lower than {baseline}'s by more than luck explains.",
            "inconclusive": f"{doubt}. {more}{how}.",
        }[verdict.outcome]


def compare(
    folders: list[Path], baseline: str | None = None, margin: float | None = None, best_of: str | None = None
) -> Comparison:
    """`margin` is by default the one that the runs were swept with."""
    runs, omissions = load_runs(folders)
    if not (started := [run for run in runs if run.started]):
        reasons = [f"  {left.path}: {left.reason}" for left in (*omissions, *map(Run.omission, runs))]
        raise RunError("\n".join(["There is no training run to compare:", *reasons]))
    notes: list[str] = []
    unstarted = [run for run in runs if not run.started]
    if best_of is not None:
        judged, notes = keep_best(started, best_of)
        kept = {run.path for run in judged}
        omissions += [run.omission() for run in started if not run.finished and run.path not in kept]
        started = judged
    baseline, groups, unused = group_runs(started, unstarted, baseline)

    newest = max(started, key=lambda run: run.record.get("created", "")).record["config"]
    criteria = Criteria(
        margin=margin
        or (None if runs[0].is_watched else newest.get("sweep", {}).get("margin"))
        or DEFAULT_MARGIN,
        comparisons=sum(bool(group.pairs(backend)) for group in groups for backend in group.runs),
        look=max(look_of(run.path, run.seed) if run.finished else 1 for run in started),
    )
    verdicts = []
    for group in groups:
        numerics = judge_group(group)
        outcomes = judge_outcomes(group, numerics, criteria)
        found = [Verdict(name, group, numerics[name], *outcomes.get(name, ())) for name in group.runs]
        verdicts += sorted(found, key=lambda verdict: -(verdict.final("val/top1") or -1))
    notes += _notes(started)
    return Comparison(baseline, criteria.margin, criteria.look, groups, verdicts, omissions + unused, notes)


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
    if cut := [run.path.name for run in runs if run.is_cut_short]:
        notes.append(f"metrics.jsonl is cut short in {some_of(cut)}. The final score there is from run.json.")
    if cut := [f"{run.path.name} at step {run.probes[-1]['step']:,}" for run in runs if run.lacks_last_probe]:
        notes.append(f"The probes end early in {some_of(cut)}, so a later fault is not ruled out.")
    watched = [run.record for run in runs if run.is_watched and run.finished]
    if keys := differing_keys(
        *({key: record.get(key) for key in ("precision", "steps")} for record in watched)
    ):
        notes.append(f"The watched runs also differ in {' and '.join(keys)}, which can move the result too.")
    if any(record.get("compiled") for record in watched):
        notes.append(
            "Some watched models were compiled. The probes ran their attention without the compiler."
        )
    return notes
