"""Is it the same computation? The verdict from a backend's probes."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from vitmask.comparison.runs import Run

DTYPE_NAMES = {"32": "float32", "bf16-mixed": "bf16", "16-mixed": "fp16"}
_IF_DIFFERENT = {
    "softmax": "That is a bug, unless it is meant to differ: then set attention.variant=true.",
    "reference": "It is not what its reference computes.",
}
_YARDSTICK = {
    "softmax": "",
    "reference": " It is a variant, judged against its reference.",
    "itself": " It is a variant with no reference, judged against itself: the formula itself is unchecked.",
}


@dataclass(frozen=True)
class Numerics:
    """Whether a backend computes what it should, and the evidence that decided."""

    verdict: str  # rounding, precision, different, non-finite or unknown
    explanation: str
    layer: str | None = None
    step: int | None = None
    seed: int | None = None
    budget_used: float | None = None  # the error, in units of what rounding may cost
    judged_against: str = "softmax"  # or, for a variant, "reference" or "itself"


class _Reading(NamedTuple):
    seed: int
    step: int
    layer: str
    values: dict[str, Any]

    @property
    def judged_against(self) -> str:
        return self.values.get("judged_against", "softmax")

    def decides(self, verdict: str, explanation: str, used: float | None = None) -> Numerics:
        return Numerics(verdict, explanation, self.layer, self.step, self.seed, used, self.judged_against)


def judge_numerics(runs: list[Run]) -> Numerics:
    """The worst that any layer showed, at any step of any seed."""
    for run in runs:
        if stopped := run.record.get("non_finite"):
            return Numerics("non-finite", run.record["error"], stopped["layer"], stopped["step"], run.seed)
    readings = [
        _Reading(run.seed, row["step"], *site)
        for run in runs
        for row in run.probes
        for site in row["sites"].items()
    ]
    if not readings:
        return Numerics("unknown", "Its runs have no probes. Train with probes.enabled=true.")
    if broken := next((reading for reading in readings if not reading.values["finite"]), None):
        return broken.decides(
            "non-finite", f"Its {broken.values['worst']} has a NaN or an infinity from finite inputs."
        )

    if faulty := next((reading for reading in readings if reading.values.get("fault")), None):
        return faulty.decides("different", faulty.values["fault"])
    # Where only some sites have the variant, the others run sdpa, and say nothing about it.
    readings = [reading for reading in readings if reading.judged_against != "softmax"] or readings
    against, dtype = readings[0].judged_against, DTYPE_NAMES[runs[0].record["precision"]]
    in_float32 = [reading for reading in readings if reading.values.get("float32_budget_used") is not None]
    if in_float32 and against != "itself":
        worst = max(in_float32, key=lambda reading: reading.values["float32_budget_used"])
        if (used := worst.values["float32_budget_used"]) > 1:
            part = worst.values["float32_worst"]
            what = f"Even in float32, its {part} is off by {times(used)} what rounding allows."
            return worst.decides("different", f"{what} {_IF_DIFFERENT[against]}", used)

    worst = max(readings, key=lambda reading: reading.values["budget_used"])
    if (used := worst.values["budget_used"]) <= 1:
        within = f"Its error in {dtype} is at most {times(used)} what rounding allows."
        return worst.decides("rounding", within + _YARDSTICK[against], used)
    right = (
        "It is right in float32" if in_float32 else "It does not run in float32, so a bug is not ruled out"
    )
    right = "Its backward pass is right" if against == "itself" else right
    loses = f"in {dtype} its {worst.values['worst']} is off by {times(used)} what rounding allows"
    scores = f"with scores up to {worst.values['max_score']:,.0f}"
    return worst.decides("precision", f"{right}, but {loses}, {scores}.{_YARDSTICK[against]}", used)


def times(factor: float) -> str:
    return f"{factor:,.0f} times" if factor >= 10 else f"{factor:.2f} times"
