"""Bug, precision or luck? An arm's answer, from its probes and from all that sets it apart from the baseline.

`luck` is not what is left when the probes find nothing. It needs an empty list of discrepancies, and so does
`variant`. answers.py puts the same list into words.
"""

import math
from collections.abc import Collection, Iterator
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np

from vitmask.comparison.arms import Group, Pair
from vitmask.comparison.findings import Finding, Place, Reading, readings_in, worst_finding
from vitmask.comparison.runs import Run
from vitmask.settings.keys import flatten

_EARLY_STEPS = 5  # up to here, training has not amplified rounding
_SHORT_STRETCH = 50  # steps without a probe that any run may have; a longer one may be half of the run
# How far apart two right runs may start: in true float32, and in any coarser arithmetic.
_OUTPUT_TOLERANCE = 2e-3, 0.1
_LOSS_TOLERANCE = 1e-3, 2e-2
_SCALE_TOLERANCE = 1e-2  # a scale may have been rounded to half precision
_BATCH_TOLERANCE = 1e-5  # of a sum of squares in float32

_FAULTS = {"different": "bug", "precision": "precision", "non-finite": "non-finite"}

# The config keys that explain why one of `Run.inputs` differs.
_CHOSEN_BY = {
    "training data": ("data.", "input."),
    "validation data": ("data.", "input."),
    "weights file": ("model.weights", "model.use_ema"),
    "model code": ("model._target_",),
    "first step": ("from_run",),
}
_PREPROCESSING = ("batch_size", "image_size", "crop_pct", "interpolation", "mean", "std", "workers")


class Discrepancy(NamedTuple):
    """A way in which an arm is unlike the baseline and is not meant to be, or evidence that is missing."""

    kind: Literal[
        "unprobed",
        "input",
        "no pair",
        "steps",
        "precision",
        "optimizer",
        "missed steps",
        "unreached",
        "wrong baseline",
        "callbacks",
        "first weights",
        "first batch",
        "start",  # one of those two, where the weights have other names
        "schedule",
        "batches",
        "no losses",
        "first losses",
        "first gradient",
        "steady gap",
    ]
    run: Run
    other: Run | None = None
    detail: str | int | None = None  # which input or site, or the step


class Evidence(NamedTuple):
    """An arm's answer, and all that it rests on."""

    answer: str  # non-finite, bug, precision, unknown, baseline, variant or luck
    finding: Finding
    discrepancies: list[Discrepancy]  # the likeliest cause first

    @property
    def verdict(self) -> str:
        return self.finding.verdict

    @property
    def place(self) -> Place:
        return self.finding.place


def judge_numerics(group: Group) -> dict[str, Evidence]:
    """Each arm's evidence."""
    found = {arm: worst_finding(runs) for arm, runs in group.arms.items()}
    baseline = group.baseline or ""
    others = [arm for arm in found if arm != baseline and baseline in found]
    meant = {arm for arm in others if _is_meant_to_differ(group, arm, baseline, found)}

    # A call with a wrong scale is still a right softmax. Only the other arm shows it up.
    for arm in [arm for arm in others if arm not in meant and found[baseline].has_right_formula]:
        if found[arm].has_right_formula and (readings := _other_scale(group.arms[arm], group.arms[baseline])):
            is_ours = not _is_one(readings[0].figures["scale"])
            odd, usual = readings if is_ours else readings[::-1]
            size = _ratio(odd, usual, "scale")
            found[arm if is_ours else baseline] = Finding(
                "other scale", odd.run, odd, other=usual.run, size=size
            )

    evidence = {}
    for arm, runs in group.arms.items():
        finding, discrepancies = found[arm], []
        if finding.kind == "unprobed" and not _needs_no_probe(finding.run):
            discrepancies.append(Discrepancy("unprobed", finding.run))
        if arm in others:
            pairs = _pairs(runs, group.arms[baseline])
            discrepancies += _unfair(runs, group.arms[baseline], pairs, group.changes(arm))
            if arm not in meant:
                discrepancies += _against_luck(finding, found[baseline], pairs)
                if finding.kind == found[baseline].kind == "sound":
                    finding = _other_output(runs, group.arms[baseline]) or finding
        elif arm != baseline:  # every arm has crashed
            discrepancies.append(Discrepancy("no pair", finding.run))
        if_sound = "baseline" if arm == baseline else "variant" if arm in meant else "luck"
        answer = _FAULTS.get(finding.verdict, "unknown" if discrepancies else if_sound)
        evidence[arm] = Evidence(answer, finding, discrepancies)
    return evidence


def draws_anew(ours: Run, theirs: Run) -> bool:
    """Whether two runs with the same dropout draw other masks, as two kernels or two splits of a batch do."""
    if ours.attention_dropout != theirs.attention_dropout:
        return False
    return bool(ours.attention_dropout) or ours.dropout_draws() != theirs.dropout_draws()


def _needs_no_probe(run: Run) -> bool:
    """Whether it was only scored, or is the trainer's `stock` on a model with no attention to judge."""
    return not run.failed and (run.is_evaluation or (run.has_nothing_to_probe and not run.is_watched))


def _is_meant_to_differ(group: Group, arm: str, baseline: str, found: dict[str, Finding]) -> bool:
    """Whether a setting sets it apart, or else another backend, where one of the two is a variant."""
    has_variant = any(found[each].place.judged_against != "softmax" for each in (arm, baseline))
    is_other = group.identities[arm].backend != group.identities[baseline].backend
    return group.is_meant_to_differ(arm) or (has_variant and is_other)


def _pairs(runs: list[Run], baseline: list[Run]) -> list[Pair]:
    """The runs that share a seed and ran to their end, with or without a score."""
    ended = {run.seed: run for run in baseline if run.has_ended}
    return [(run, ended[run.seed]) for run in runs if run.has_ended and run.seed in ended]


def _unfair(
    runs: list[Run], baseline: list[Run], pairs: list[Pair], changes: Collection[str]
) -> Iterator[Discrepancy]:
    """What would move the gap of any arm, and is explained by none of the keys in `changes`."""
    chosen = [key for key in changes if key.removeprefix("data.") not in _PREPROCESSING]
    for name, keys in _CHOSEN_BY.items():
        values = {run.inputs()[name] for run in (*runs, *baseline) if run.started}
        if len(values - {None}) > 1 and not any(key.startswith(keys) for key in chosen):
            yield Discrepancy("input", runs[0], baseline[0], name)
    for ours, theirs in pairs:
        if ours.last_step != theirs.last_step and not _may_end_apart(ours, theirs, changes):
            yield Discrepancy("steps", ours, theirs)
        if ours.is_watched and not changes:  # the trainer has these in its config
            for kind in ("precision", "optimizer"):
                if len({ours.record[kind], theirs.record[kind]} - {None}) > 1:
                    yield Discrepancy(kind, ours, theirs)
    yield from (gap for run in runs for gap in _missed_by_probes(run))


def _may_end_apart(ours: Run, theirs: Run, changes: Collection[str]) -> bool:
    """Whether a setting chose their lengths, or early stopping that both have or that is the change."""
    if not (early := [run for run in (ours, theirs) if run.stopped_early]):
        return bool(changes)
    is_fair = ours.callbacks() == theirs.callbacks() or any(key.startswith("callbacks.") for key in changes)
    return is_fair and all(run.has_early_stopping for run in early)


def _against_luck(own: Finding, baseline: Finding, pairs: list[Pair]) -> Iterator[Discrepancy]:
    """What keeps an arm from being the same computation as the baseline, on the same numbers."""
    yield from (Discrepancy("unprobed", each.run) for each in (own, baseline) if each.kind == "unprobed")
    if baseline.verdict in ("different", "non-finite"):
        yield Discrepancy("wrong baseline", own.run)
    if not pairs:
        yield Discrepancy("no pair", own.run)
    for ours, theirs in pairs:
        yield from _missed_by_probes(theirs)
        for run in (ours, theirs):  # in the trainer, such a site has the same code in both
            if run.is_watched and (sites := run.record["attention"]["unreached"]):
                yield Discrepancy("unreached", run, detail=sites[0])
        if ours.callbacks() != theirs.callbacks():
            yield Discrepancy("callbacks", ours, theirs)
        if start := _other_start(ours, theirs):
            yield start
        yield from _other_loop(ours, theirs)
        if draws_anew(ours, theirs) or ours.is_control or theirs.is_control:
            continue  # a control differs by one rounding, however fast that grows
        if _excess_gap(ours, theirs, "gradient"):  # an untrained model has much the same loss on any labels
            yield Discrepancy("first gradient", ours, theirs)
        steps = np.intersect1d(ours.steps, theirs.steps)
        steps = steps[: max(1, np.count_nonzero(steps <= ours.record["first_step"] + _EARLY_STEPS))]
        allowed = _allowed((ours, theirs), *_LOSS_TOLERANCE)
        if not len(steps):
            yield Discrepancy("no losses", ours, theirs)
        elif not np.allclose(ours.losses_at(steps), theirs.losses_at(steps), allowed):
            yield Discrepancy("first losses", ours, theirs)


def _missed_by_probes(run: Run) -> Iterator[Discrepancy]:
    """The stretches of a run that its probes missed, by the step after which each begins."""
    if not (run.has_ended and run.probes):
        if run.has_ended and not _needs_no_probe(run):
            yield Discrepancy("unprobed", run)
        return
    first, probed = int(run.steps[0]) if len(run.steps) else 0, sorted(row["step"] for row in run.probes)
    if probed[-1] < run.last_step or run.steps_go_back or run.record["probe_error"]:
        yield Discrepancy("missed steps", run, detail=probed[-1])
    for before, after in pairwise([first, *(step for step in probed if step > first)]):
        if after - before > max(_SHORT_STRETCH, (run.last_step - first + 1) / 2):
            yield Discrepancy("missed steps", run, detail=before)


def _other_start(ours: Run, theirs: Run) -> Discrepancy | None:
    """A difference in the first weights or batch. What one of the runs did not record is no evidence."""
    one, other = ours.record["start"], theirs.record["start"]
    if not one or not other:
        return None
    is_comparable = one.get("layout") is not None and one["layout"] == other.get("layout")
    if is_comparable and one["weights"] != other["weights"]:
        return Discrepancy("first weights", ours, theirs)
    if one["fingerprint"] != other["fingerprint"]:
        return Discrepancy("first batch" if is_comparable else "start", ours, theirs)
    return None


def _other_loop(ours: Run, theirs: Run) -> Iterator[Discrepancy]:
    """Where two watched loops took other batches or optimiser settings, as their probes noted them."""
    noted = {row["step"]: row for row in theirs.probes if "batch" in row}
    for row in (row for row in ours.probes if "batch" in row and row["step"] in noted):
        other = noted[row["step"]]
        if len({row["optimizer"], other["optimizer"]} - {None}) > 1:
            yield Discrepancy("schedule", ours, theirs, row["step"])
        is_same_batch = math.isclose(row["batch"] or 0, other["batch"] or 0, rel_tol=_BATCH_TOLERANCE)
        if not is_same_batch and not draws_anew(ours, theirs):  # dropout and shuffling may share a generator
            yield Discrepancy("batches", ours, theirs, row["step"])


def _other_output(runs: list[Run], baseline: list[Run]) -> Finding | None:
    """Probes see only the attention calls. A model that differs around them shows in its first output."""
    for run, other in ((run, other) for run in runs for other in baseline if run.seed == other.seed):
        is_same_model = run.inputs()["model code"] == other.inputs()["model code"]
        if is_same_model and not _other_start(run, other) and (gap := _excess_gap(run, other, "output")):
            return Finding("other output", run, other=other, size=gap)
    return None


def _excess_gap(run: Run, other: Run, part: str) -> float | None:
    """The relative gap in a part of their first passes, if both recorded it and it is more than rounding."""
    ours, right = ((each.record["start"] or {}).get(part) for each in (run, other))
    if not (ours and right) or len(ours) != len(right) or None in (*ours, *right):
        return None
    gap = math.dist(ours, right) / (math.hypot(*right) or math.inf)
    return gap if gap > _allowed((run, other), *_OUTPUT_TOLERANCE) else None


def _other_scale(runs: list[Run], baseline: list[Run]) -> tuple[Reading, Reading] | None:
    """The first site whose scale differs. Sites are matched in order, since a copy may name them otherwise.

    A model can fold its scale into the queries where no call shows it, so the scores must bear it out.
    """
    pairs = [(run, other) for run in runs for other in baseline if run.probes and other.probes]
    pair = max(pairs, key=lambda pair: pair[0].seed == pair[1].seed)
    first, right = (readings_in(run, run.probes[0]) for run in pair)
    for ours, theirs in zip(first, right, strict=True) if len(first) == len(right) else ():
        scales, scores = _ratio(ours, theirs, "scale"), _ratio(ours, theirs, "max_score")
        if not _is_one(scales) and abs(math.log(scores / scales)) < abs(math.log(scores)):
            return ours, theirs
    return None


def _ratio(ours: Reading, theirs: Reading, figure: str) -> float:
    """How many times as large our figure is. It is 1, which is no evidence, if either lacks it."""
    one, other = ours.figures.get(figure), theirs.figures.get(figure)
    return abs(one / other) if one and other else 1.0


def _is_one(scale: float) -> bool:
    return math.isclose(scale, 1, rel_tol=_SCALE_TOLERANCE)


def _allowed(pair: Pair, in_float32: float, otherwise: float) -> float:
    is_exact = all(run.dtype == "float32" and not flatten(run.config).get("trainer.tf32") for run in pair)
    return in_float32 if is_exact else otherwise
