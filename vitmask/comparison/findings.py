"""Is its attention right? The one finding of an arm's probes that decides its `numerics`."""

from typing import Any, Literal, NamedTuple

from vitmask.comparison.runs import Run
from vitmask.runs.logs import Row

Kind = Literal[
    "unprobed",
    "diverged",  # training met a NaN or an infinity
    "non-finite result",  # the backend made one from finite inputs
    "fault",  # the backward pass, the softmax's axis, the dropout or an added loss is wrong
    "other formula",  # an error is beyond the budget, and coarser rounding does not explain it
    "other scale",  # the call is computed rightly, but not with the scale that it has in the other arm
    "other output",  # the calls are right, but the same weights and batch give the other arm another output
    "lost gradient",  # half precision has swamped it, as it would in any fused kernel
    "beyond budget",  # the formula is right, but it rounds more coarsely than a careful kernel
    "sound",
]
_VERDICTS: dict[Kind, str] = {
    "unprobed": "unknown",
    "diverged": "non-finite",
    "non-finite result": "non-finite",
    "fault": "different",
    "other formula": "different",
    "other scale": "different",
    "other output": "different",
    "lost gradient": "precision",
    "beyond budget": "precision",
    "sound": "rounding",
}


class Deviation(NamedTuple):
    """How far a site's results are from float64's, in one arithmetic."""

    dtype: str
    budget_used: float  # the largest error, in units of what rounding may cost
    worst: str  # the result that has it, such as "key gradient"
    part: str  # the output if that is off too, since the gradients follow from it; otherwise `worst`
    error: float  # of that part, relative to its size
    is_rounding: bool  # beyond the budget: whether coarser rounding explains it


class Reading(NamedTuple):
    """What one probe measured at one site. docs/precision.md lists the figures."""

    run: Run
    step: int
    layer: str
    figures: dict[str, Any]

    @property
    def judged_against(self) -> str:
        """`softmax`, or for a variant `reference` or `itself`."""
        return self.figures.get("judged_against") or "softmax"

    def deviation(self, *, in_float32: bool = False) -> Deviation | None:
        """In the arithmetic of training, or in true float32. None where the backend did not run in that."""
        prefix = "float32_" if in_float32 else ""
        found = {key.removeprefix(prefix): v for key, v in self.figures.items() if key.startswith(prefix)}
        if (used := found.get("budget_used")) is None:
            return None
        part = "output" if found["output_is_off"] else found["worst"]
        error = found["output_error" if part == "output" else "gradient_error"]
        dtype = "float32" if in_float32 else found["dtype"]
        return Deviation(dtype, used, found["worst"], part, error, bool(found.get("is_rounding")))


class Place(NamedTuple):
    """Where a finding was made, as `decided_by` in comparison.json gives it."""

    layer: str | None = None
    step: int | None = None
    seed: int | None = None
    budget_used: float | None = None
    judged_against: str = "softmax"


class Finding(NamedTuple):
    """The worst that an arm's probes showed, and the measurements behind it."""

    kind: Kind
    run: Run
    reading: Reading | None = None
    deviation: Deviation | None = None
    lost: Reading | None = None  # the reading with the worst lost gradient, if there is one
    other: Run | None = None  # the run that showed up its scale or its output
    size: float = 0.0  # the ratio of those scales, or the relative gap between those outputs

    @property
    def verdict(self) -> str:
        """rounding, precision, different, non-finite or unknown."""
        return _VERDICTS[self.kind]

    @property
    def place(self) -> Place:
        if self.kind == "diverged":
            nan = self.run.record["non_finite"]
            return Place(nan["layer"], nan["step"], self.run.seed)
        if (reading := self.reading) is None:
            return Place()
        used = self.deviation.budget_used if self.deviation else None
        return Place(reading.layer, reading.step, self.run.seed, used, reading.judged_against)

    @property
    def has_right_formula(self) -> bool:
        """Whether it computes what it should, however coarsely it rounds."""
        return self.verdict in ("rounding", "precision")


def worst_finding(runs: list[Run]) -> Finding:
    """The worst that any layer showed, at any step of any seed."""
    if diverged := next((run for run in runs if run.diverged), None):
        return Finding("diverged", diverged)
    readings = [reading for run in runs for row in run.probes for reading in readings_in(run, row)]
    if not readings:
        return Finding("unprobed", next((run for run in runs if run.failed), runs[0]))
    if broken := next((reading for reading in readings if not reading.figures["finite"]), None):
        return Finding("non-finite result", broken.run, broken)
    if faulty := next((reading for reading in readings if reading.figures["fault_kind"]), None):
        return Finding("fault", faulty.run, faulty)

    # Where only some sites have the variant, the others run sdpa, and say nothing about it.
    readings = [reading for reading in readings if reading.judged_against != "softmax"] or readings
    for in_float32 in (True, False) if readings[0].judged_against != "itself" else ():
        measured = _worst_first(readings, in_float32=in_float32)
        if wrong := [
            (reading, off) for reading, off in measured if off.budget_used > 1 and not off.is_rounding
        ]:
            reading, deviation = max(wrong, key=lambda found: "cause" in found[0].figures)
            return Finding("other formula", reading.run, reading, deviation)
    losing = (reading for reading in readings if reading.figures.get("lost"))
    lost = max(losing, key=lambda reading: reading.figures["lost_error"], default=None)
    reading, deviation = _worst_first(readings)[0]
    if deviation.budget_used > 1:
        return Finding("beyond budget", reading.run, reading, deviation, lost)
    if lost:
        return Finding("lost gradient", lost.run, lost, lost.deviation(), lost)
    return Finding("sound", reading.run, reading, deviation)


def readings_in(run: Run, row: Row) -> list[Reading]:
    return [Reading(run, row["step"], *site) for site in row["sites"].items()]


def _worst_first(readings: list[Reading], *, in_float32: bool = False) -> list[tuple[Reading, Deviation]]:
    found = [(reading, each) for reading in readings if (each := reading.deviation(in_float32=in_float32))]
    return sorted(found, key=lambda item: -item[1].budget_used)
