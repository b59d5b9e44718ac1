"""Is it the same computation? The verdict from a backend's probes."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from vitmask.comparison.grouping import Group
from vitmask.comparison.runs import Run

DTYPE_NAMES = {
    "32": "float32",
    "bf16-mixed": "bf16",
    "16-mixed": "fp16",
    "bfloat16": "bf16",
    "float16": "fp16",
}
_IF_DIFFERENT = {
    "softmax": "That is a bug, unless it is meant to differ: then set attention.variant=true.",
    "reference": "It is not what its reference computes.",
}
_YARDSTICK = {
    "softmax": "",
    "reference": " It is a variant, judged against its reference.",
    "itself": " It is a variant with no reference, judged against itself: the formula itself is unchecked.",
}
_SAME_OUTPUT = {"32": 2e-3}  # how far two right models may be apart at their start; 0.1 in half precision


@dataclass(frozen=True)
class Numerics:
    """Whether a backend computes what it should, and the evidence that decided."""

    verdict: str  # rounding, precision, different, non-finite or unknown
    explanation: str
    finding: str  # the same in one clause
    remedy: str = ""  # another clause
    layer: str | None = None
    step: int | None = None
    seed: int | None = None
    budget_used: float | None = None  # the error, in units of what rounding may cost
    judged_against: str = "softmax"  # or, for a variant, "reference" or "itself"

    @property
    def is_softmax(self) -> bool:
        """Whether it is softmax attention, within rounding."""
        return self.verdict == "rounding" and self.judged_against == "softmax"


class _Reading(NamedTuple):
    """What one probe measured at one site."""

    run: Run
    step: int
    layer: str
    values: dict[str, Any]

    @property
    def judged_against(self) -> str:
        return self.values.get("judged_against", "softmax")

    @property
    def dtype(self) -> str:
        name = self.values.get("dtype") or self.run.record["precision"]
        return DTYPE_NAMES.get(name, name)

    def error(self, prefix: str = "") -> str:
        """Such as `its key gradient is off by 3.1%`."""
        part = "output" if self.values.get(f"{prefix}output_is_off") else self.values[f"{prefix}worst"]
        size = self.values[f"{prefix}{'output' if part == 'output' else 'gradient'}_error"]
        return f"its {part} is off by {percent(size)}"

    def decides(
        self, verdict: str, explanation: str, finding: str, remedy: str, used: float | None = None
    ) -> Numerics:
        where = self.layer, self.step, self.run.seed
        return Numerics(verdict, explanation, finding, remedy, *where, used, self.judged_against)


def judge_group(group: Group) -> dict[str, Numerics]:
    found = {backend: judge_numerics(runs) for backend, runs in group.runs.items()}
    for backend, numerics in found.items():
        if numerics.is_softmax and group.baseline and found[group.baseline].is_softmax:
            found[backend] = _other_model(group.runs[backend], group.runs[group.baseline]) or numerics
    return found


def judge_numerics(runs: list[Run]) -> Numerics:
    """The worst that any layer showed, at any step of any seed."""
    if diverged := next((run for run in runs if run.diverged), None):
        return _diverged(diverged)
    readings = [
        _Reading(run, row["step"], *site)
        for run in runs
        for row in run.probes
        for site in row["sites"].items()
    ]
    if not readings:
        return _unknown(runs)
    if broken := next((reading for reading in readings if not reading.values["finite"]), None):
        what = f"its {broken.values['worst']} has a NaN or an infinity from finite inputs"
        remedy = f"{_check(broken.run)} tries the usual causes"
        return broken.decides("non-finite", f"I{what[1:]}.", f"{what} in {broken.layer}", remedy)
    if faulty := next((reading for reading in readings if reading.values.get("fault")), None):
        fault = faulty.values["fault"]
        finding = (fault[0].lower() + fault[1:]).partition(": ")[0].rstrip(".")
        return faulty.decides("different", fault, finding, f"run {_check(faulty.run)} for the details")
    # Where only some sites have the variant, the others run sdpa, and say nothing about it.
    readings = [reading for reading in readings if reading.judged_against != "softmax"] or readings
    return (
        _other_formula(readings) or _beyond_budget(readings) or _lost_gradient(readings) or _sound(readings)
    )


def _diverged(run: Run) -> Numerics:
    error, where = run.record["error"], run.record["non_finite"]
    finding = f"it went non-finite at step {where['step']:,}" + (
        f", in {where['layer']}" if where["layer"] else ""
    )
    advice = error.strip().rstrip(".").rpartition(". ")[2].rpartition(": ")[2]
    return Numerics(
        "non-finite", error, finding, advice[:1].lower() + advice[1:], where["layer"], where["step"], run.seed
    )


def _unknown(runs: list[Run]) -> Numerics:
    if failed := next((run for run in runs if run.failed), None):
        error = failed.record.get("error", "")
        return Numerics(
            "unknown", f"It crashed before any probe. {error}", "it crashed before any probe", "mend that"
        )
    if error := runs[0].record.get("probe_error"):
        return Numerics(
            "unknown", f"Probing failed. {error}", "probing failed", "run.json says why, under probe_error"
        )
    if runs[0].is_watched:
        finding = "the probes saw no call of scaled_dot_product_attention, so a bug is not ruled out"
        remedy = "compare it with a model that you trust, by diff_models"
        return Numerics("unknown", f"T{finding[1:]}.", finding, remedy)
    explanation = "Its runs have no probes. Train with probes.enabled=true."
    return Numerics(
        "unknown", explanation, "no probe ran, so a bug is not ruled out", "train with probes.enabled=true"
    )


def _other_formula(readings: list[_Reading]) -> Numerics | None:
    """An error beyond the budget that coarser rounding does not explain."""
    if (against := readings[0].judged_against) == "itself":
        return None
    for prefix in ("float32_", ""):
        # vitmask 0.1 did not tell the two apart. It took any error in float32 for a fault, and no other.
        wrong = [
            reading
            for reading in readings
            if (reading.values.get(f"{prefix}budget_used") or 0) > 1
            and not reading.values.get(f"{prefix}is_rounding", not prefix)
        ]
        if wrong:
            worst = max(wrong, key=lambda reading: reading.values[f"{prefix}budget_used"])
            used, part = worst.values[f"{prefix}budget_used"], worst.values[f"{prefix}worst"]
            where = "even in float32" if prefix else f"in {worst.dtype}, and not by rounding,"
            what = (
                f"{where.capitalize().rstrip(',')}, its {part} is off by {times(used)} what rounding allows."
            )
            right = "softmax attention" if against == "softmax" else "what its reference computes"
            finding = f"it is not {right}, since {where} {worst.error(prefix)}"
            remedy = f"run {_check(worst.run)} to name the cause"
            remedy += ", or declare it a variant if that is meant" * (against == "softmax")
            return worst.decides("different", f"{what} {_IF_DIFFERENT[against]}", finding, remedy, used)
    return None


def _beyond_budget(readings: list[_Reading]) -> Numerics | None:
    worst = max(readings, key=lambda reading: reading.values["budget_used"])
    if (used := worst.values["budget_used"]) <= 1:
        return None
    against, values = worst.judged_against, worst.values
    if against == "itself":
        right = "Its backward pass is right"
    elif "float32_budget_used" not in values:
        right = "It does not run in float32, and its error is that of rounding"
    else:
        right = "It is right in float32" if values["float32_budget_used"] <= 1 else "Its formula is right"
    loses = f"in {worst.dtype} its {values['worst']} is off by {times(used)} what rounding allows"
    scores = f"{values['max_score']:,.0f}" if values["max_score"] >= 10 else f"{values['max_score']:.2g}"
    explanation = f"{right}, but {loses}, with scores up to {scores}.{_YARDSTICK[against]}"
    finding = f"the formula is right, but in {worst.dtype} {worst.error()}, which is more than rounding needs"
    remedy = "compute its scores and softmax in float32" + (", as masked_safe does" * (against == "softmax"))
    if worst.dtype == "float32":
        remedy = "it computes in TF32 or half precision, so turn that off if you need float32"
    elif lost := _lost_gradient(readings):
        finding, remedy = lost.finding, lost.remedy  # the larger error, and two figures from one reading
    return worst.decides("precision", explanation, finding, remedy, used)


def _lost_gradient(readings: list[_Reading]) -> Numerics | None:
    if not (lost := [reading for reading in readings if reading.values.get("lost")]):
        return None
    worst = max(lost, key=lambda reading: reading.values["lost_error"])
    values = worst.values
    loses = f"in {worst.dtype} its {values['lost']} is off by {percent(values['lost_error'])}"
    remedy = "compute that attention in float32"
    if values["better"]:
        remedy = (
            f"use {values['better']}, which is off by {percent(values['better_error'])} on the same inputs"
        )
    explanation = (
        f"It rounds no worse than a fused kernel, but {loses}, with a bias of {values['gradient_bias']:.2f}. "
        f"That happened in {len(lost):,} of {len(readings):,} readings.{_YARDSTICK[worst.judged_against]}"
    )
    return worst.decides(
        "precision", explanation, f"the formula is right, but {loses}", remedy, values["budget_used"]
    )


def _sound(readings: list[_Reading]) -> Numerics:
    worst = max(readings, key=lambda reading: reading.values["budget_used"])
    used = worst.values["budget_used"]
    within = f"Its error in {worst.dtype} is at most {times(used)} what rounding allows."
    return worst.decides(
        "rounding", within + _YARDSTICK[worst.judged_against], "its probes were sound", "", used
    )


def _other_model(runs: list[Run], baseline: list[Run]) -> Numerics | None:
    """Watched models may differ around their attention. Then the same start gives another output."""
    theirs = {run.seed: run for run in baseline}
    for run in runs:
        other = theirs.get(run.seed, run)
        ours, right = (each.record["start"] or {} for each in (run, other))
        if not ours.get("output") or not right.get("output") or ours["fingerprint"] != right["fingerprint"]:
            continue
        allowed = max(_SAME_OUTPUT.get(each.record["precision"], 0.1) for each in (run, other))
        if len(ours["output"]) == len(right["output"]) and None not in (*ours["output"], *right["output"]):
            gap = math.dist(ours["output"], right["output"]) / (math.hypot(*right["output"]) or math.inf)
            if gap > allowed:
                finding = (
                    f"from the same weights and batch as {other.title}, its output is off by {percent(gap)}"
                )
                explanation = f"Its SDPA calls are right, but {finding}."
                return Numerics(
                    "different", explanation, finding, "run diff_models on the two to find the module"
                )
    return None


def _check(run: Run) -> str:
    return "check_attention" if run.is_watched else "`vitmask check`"


def times(factor: float) -> str:
    return f"{factor:,.0f} times" if factor >= 10 else f"{factor:.2f} times"


def percent(share: float) -> str:
    if share >= 10:
        return f"{share:,.0f} times its size"
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"
