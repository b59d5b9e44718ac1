"""`compare`: from run directories to a verdict on each arm. Start reading here."""

import math
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from statistics import fmean, mode
from typing import NamedTuple

import numpy as np

from vitmask.comparison.arms import Group, Pair, group_runs
from vitmask.comparison.best_of import keep_best
from vitmask.comparison.evidence import Discrepancy, Evidence, draws_anew, judge_numerics
from vitmask.comparison.labels import as_override
from vitmask.comparison.looks import look_of
from vitmask.comparison.outcomes import Obstacle, at_chance, judge_outcomes, obstacle_to
from vitmask.comparison.runs import Omission, Run, load_runs
from vitmask.comparison.statistics import MAX_SEEDS, Criteria, Difference, Outcome
from vitmask.errors import RunError
from vitmask.settings.keys import DEFAULTS, differing_keys, flatten
from vitmask.terminal import some_of

_CIRCUMSTANCES = ("devices.", "versions.", "config.trainer.compile", "config.trainer.accumulate")


@dataclass(frozen=True)
class Verdict:
    """The findings on one arm, and summaries of its runs."""

    arm: str  # its label
    group: Group
    evidence: Evidence
    baseline: "Verdict | None"  # None for the baseline itself, and in a group that has none
    top1: Outcome | None = None  # None without a pair that was scored on the same images
    val_loss: Difference | None = None

    @property
    def name(self) -> str:
        """The label, with the settings of its group if there are several."""
        return f"{self.arm} ({self.group.title})" if self.group.title else self.arm

    @property
    def tuned(self) -> str:
        """`at KEY=VALUE` for the value that `--best-of` chose, or else nothing."""
        tuning = self.runs[0].tuning
        return f"at {as_override(*tuning)}" if tuning and tuning.value is not None else ""

    @property
    def label(self) -> str:
        return f"{self.arm} {self.tuned}" if self.tuned else self.arm

    @property
    def runs(self) -> list[Run]:
        return self.group.arms[self.arm]

    @property
    def pairs(self) -> list[Pair]:
        return self.group.pairs(self.arm)

    @property
    def seeds(self) -> list[int]:
        """The paired seeds, or without any, the finished ones."""
        return [run.seed for run, _ in self.pairs] or list(self.group.finished(self.arm))

    @property
    def is_baseline(self) -> bool:
        return self.arm == self.group.baseline

    @property
    def answer(self) -> str:
        return self.evidence.answer

    @property
    def outcome(self) -> str:
        return "baseline" if self.is_baseline else self.top1.verdict if self.top1 else "inconclusive"

    @property
    def obstacle(self) -> Obstacle | None:
        """Why it has no outcome, if more seeds would not give it one."""
        return None if self.is_baseline else obstacle_to(self.group, self.arm)

    @property
    def learned_nothing(self) -> bool:
        """Whether it scores at chance level, as does any baseline that it is compared with."""
        if self.top1:
            return self.obstacle == "nothing learned"
        finished = list(self.group.finished(self.arm).values())
        return bool(finished) and at_chance(finished)

    @property
    def loss_outcome(self) -> str | None:
        """`better` or `worse`, where top-1 cannot tell and the validation loss can."""
        if self.outcome != "inconclusive" or self.obstacle or self.val_loss is None:
            return None
        return {"better": "worse", "worse": "better"}.get(self.val_loss.verdict(margin=0))  # lower is better

    @property
    def seeds_needed(self) -> int | None:
        """About how many seeds in all would settle an inconclusive outcome, if more can."""
        judged = self.top1.seeds_needed if self.top1 else None
        if judged and self.runs[0].tuning:  # a third of the seeds go to choosing the value
            return min(math.ceil(1.5 * judged), MAX_SEEDS)
        return judged

    @property
    def sweep_adds_seeds(self) -> bool:
        """Whether `sweep.max_seeds` would go on until this outcome is settled."""
        return not (self.runs[0].is_watched or self.runs[0].tuning)

    @property
    def can_settle(self) -> bool:
        return self.seeds_needed is not None

    @property
    def error(self) -> str | None:
        """What it crashed with, if none of its runs finished."""
        errors = [run.record["error"] or "" for run in self.runs if run.failed]
        return errors[0] if errors and not self.group.finished(self.arm) else None

    @property
    def copies(self) -> int:
        """How many of its validation images it was trained on too."""
        return max(run.record["data"].get("copies") or 0 for run in self.runs)

    def scores(self, metric: str) -> list[float]:
        """The final value of a validation metric in each finished run."""
        return [run.final[metric] for run in self.runs if run.finished and run.has(metric)]

    def mean(self, metric: str) -> float | None:
        return fmean(scores) if (scores := self.scores(metric)) else None

    def probed(self, figure: str) -> float | None:
        """The largest value of a figure in probes.jsonl."""
        sites = (site for run in self.runs for row in run.probes for site in row["sites"].values())
        return max((site[figure] for site in sites if site.get(figure) is not None), default=None)

    def loss_gaps(self) -> tuple[np.ndarray, np.ndarray]:
        """The steps that all its pairs have, and the absolute loss gap of each pair at them."""
        steps = reduce(np.intersect1d, [run.steps for pair in self.pairs for run in pair] or [np.empty(0)])
        gaps = [abs(ours.losses_at(steps) - theirs.losses_at(steps)) for ours, theirs in self.pairs]
        return steps, np.array(gaps)

    def largest_gap(self) -> float | None:
        gaps = self.loss_gaps()[1]
        return float(np.nanmax(gaps)) if gaps.size else None


class Point(NamedTuple):
    """An arm, at its value of a swept number."""

    value: float
    verdict: Verdict


@dataclass(frozen=True)
class Comparison:
    """Every arm's verdict, best first within its group, and the runs that had no part in one."""

    baseline: str | None  # None if every arm crashed
    margin: float
    look: int
    groups: list[Group]
    verdicts: list[Verdict]
    omissions: list[Omission]
    notes: list[str]

    def within(self, group: Group) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.group is group]

    @property
    def is_of_evaluations(self) -> bool:
        return self.started_runs()[0].is_evaluation

    @property
    def series(self) -> dict[str, dict[str, list[Point]]]:
        """For each swept number, the lines along which only it changes, by their labels."""
        found: dict[str, dict[str, list[Point]]] = {}
        for verdict in sorted(self.verdicts, key=lambda verdict: not verdict.is_baseline):
            identity = verdict.group.identities[verdict.arm]
            for key, value in identity.numbers().items() if verdict.scores("val/top1") else ():
                found.setdefault(key, {}).setdefault(identity.label([key]), []).append(Point(value, verdict))
        return {
            key: {label: sorted(line, key=lambda point: point.value) for label, line in lines.items()}
            for key, lines in found.items()
            if any(len({point.value for point in line}) > 1 for line in lines.values())
        }

    def started_runs(self) -> list[Run]:
        return [run for verdict in self.verdicts for run in verdict.runs if run.started]


def compare(
    folders: list[Path], baseline: str | None = None, margin: float | None = None, best_of: str | None = None
) -> Comparison:
    """Compare the runs in and under the folders. `margin` is by default the one that they were swept with."""
    runs, omissions = load_runs(folders)
    started, unstarted = [run for run in runs if run.started], [run for run in runs if not run.started]
    if not started:
        reasons = [f"  {left.path}: {left.reason}" for left in (*omissions, *map(Run.omission, runs))]
        raise RunError("\n".join(["There is no training run to compare:", *reasons]))
    notes: list[str] = []
    if best_of is not None:
        judged, notes = keep_best(started, best_of)
        kept = {run.path for run in judged}
        omissions += [run.omission() for run in started if not run.finished and run.path not in kept]
        started = judged
    groups, unused = group_runs(started, unstarted, baseline)
    baseline = mode([group.baseline for group in groups if group.baseline] or [None])

    newest = max(started, key=lambda run: run.record["created"])
    criteria = Criteria(
        margin=margin or flatten(newest.config).get("sweep.margin") or DEFAULTS["sweep"]["margin"],
        comparisons=sum(bool(group.pairs(arm)) for group in groups for arm in group.arms),
        look=max(look_of(run) if run.finished else 1 for run in started),
    )
    verdicts = [verdict for group in groups for verdict in _judge(group, criteria)]
    notes += _notes(started, groups)
    return Comparison(baseline, criteria.margin, criteria.look, groups, verdicts, omissions + unused, notes)


def _judge(group: Group, criteria: Criteria) -> list[Verdict]:
    evidence = judge_numerics(group)
    lucky = [arm for arm in group.arms if evidence[arm].answer == "luck"]
    alike = [arm for arm in lucky if not any(draws_anew(*pair) for pair in group.pairs(arm))]
    outcomes = judge_outcomes(group, alike, criteria)
    for arm in lucky:  # a gap that is more than luck needs a cause, such as a baseline that loses precision
        is_apart = arm in outcomes and outcomes[arm][0].verdict in ("better", "worse")
        if is_apart and evidence[group.baseline or ""].answer != "precision":
            gap = Discrepancy("steady gap", group.arms[arm][0])
            evidence[arm] = Evidence("unknown", evidence[arm].finding, [gap])
    found: dict[str | None, Verdict] = {}
    for name in group.arms:  # the baseline comes first
        found[name] = Verdict(name, group, evidence[name], found.get(group.baseline), *outcomes.get(name, ()))
    return sorted(found.values(), key=lambda verdict: -(verdict.mean("val/top1") or -1))


def _notes(runs: list[Run], groups: list[Group]) -> list[str]:
    """Warnings about what may have moved a result, and is no reason to refuse the comparison."""
    facts = [{k: v for k, v in flatten(run.record).items() if k.startswith(_CIRCUMSTANCES)} for run in runs]
    finished, notes = [run for run in runs if run.finished], []
    swept = {key for group in groups for identity in group.identities.values() for key in identity.settings}
    differing = (key.removeprefix("config.") for key in differing_keys(*facts))
    if keys := [key for key in differing if key not in swept]:
        notes.append(f"The runs also differ in {', '.join(keys)}, which can change rounding and speed.")
    if keys := [key for key in differing_keys(*map(Run.callbacks, runs)) if key not in swept]:
        notes.append(f"The runs also differ in {some_of(keys)}, and a callback can change what a run learns.")
    if early := [run for run in finished if run.stopped_early]:
        where = some_of(f"{run.path.name} at step {run.last_step:,}" for run in early)
        notes.append(f"Some runs were stopped early, and count as they were then: {where}.")
    if copies := max(run.record["data"].get("copies") or 0 for run in runs):
        notes.append(f"Up to {copies:,} validation images were trained on too, which flatters the scores.")
    if cut := [run.path.name for run in runs if run.is_cut_short]:
        notes.append(f"metrics.jsonl is cut short in {some_of(cut)}. The final score there is from run.json.")
    if early := [run for run in finished if run.probes and run.probes[-1]["step"] < run.last_step]:
        where = some_of(f"{run.path.name} at step {run.probes[-1]['step']:,}" for run in early)
        notes.append(f"The probes end early in {where}, so a later fault is not ruled out.")
    if partly := [run for run in runs if run.probes and run.record["attention"]["unreached"]]:
        sites = some_of(partly[0].record["attention"]["unreached"], limit=2)
        names = some_of(dict.fromkeys(run.title for run in partly))
        notes.append(f"In {names}, probes cannot reach {sites}, so a fault there is not ruled out.")
    if any(run.is_watched and run.record["compiled"] for run in finished):
        notes.append(
            "Some watched models were compiled. The probes ran their attention without the compiler."
        )
    return notes
