"""Is it the same computation? What an arm's probes, and the start of its runs, show.

The findings here are data. answers.py puts them into words.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from vitmask.comparison.arms import Group, Pair
from vitmask.comparison.runs import Run
from vitmask.runs.logs import Row
from vitmask.settings.keys import flatten

Mismatch = Literal["steps", "optimizer", "first weights", "first losses"]

_EARLY_STEPS = 5  # up to here, training has not amplified rounding
# How far apart two right runs may start: in true float32, and in any coarser arithmetic.
_OUTPUT_TOLERANCE = 2e-3, 0.1
_LOSS_TOLERANCE = 1e-3, 2e-2
_SCALE_TOLERANCE = 1e-2  # a scale may have been rounded to half precision


class Deviation(NamedTuple):
    """How far a site's results are from float64's, in one arithmetic."""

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
        if found.get("budget_used") is None:
            return None
        part = "output" if found["output_is_off"] else found["worst"]
        error = found["output_error" if part == "output" else "gradient_error"]
        return Deviation(found["budget_used"], found["worst"], part, error, bool(found.get("is_rounding")))


class Place(NamedTuple):
    """Where a finding was made, as `decided_by` in comparison.json gives it."""

    layer: str | None = None
    step: int | None = None
    seed: int | None = None
    budget_used: float | None = None
    judged_against: str = "softmax"


@dataclass(frozen=True)
class Evidence:
    """The finding that decides an arm's `numerics`. Each kind of finding is a subclass."""

    verdict: ClassVar[Literal["rounding", "precision", "different", "non-finite", "unknown"]]
    run: Run

    @property
    def place(self) -> Place:
        return Place()

    @property
    def is_softmax(self) -> bool:
        """Whether the arm is softmax attention, within rounding."""
        return self.verdict == "rounding" and self.has_softmax_formula

    @property
    def has_softmax_formula(self) -> bool:
        """Whether the arm is softmax attention, however coarsely it rounds."""
        return self.verdict in ("rounding", "precision") and self.place.judged_against == "softmax"


class Unprobed(Evidence):
    """No run of the arm has a probe."""

    verdict = "unknown"


class Diverged(Evidence):
    """Training met a NaN or an infinity."""

    verdict = "non-finite"

    @property
    def place(self) -> Place:
        return Place(
            self.run.record["non_finite"]["layer"], self.run.record["non_finite"]["step"], self.run.seed
        )


@dataclass(frozen=True)
class OtherOutput(Evidence):
    """The attention calls are right, but the baseline's first weights and batch give another output."""

    verdict = "different"
    baseline: Run
    gap: float  # relative to the baseline's output


@dataclass(frozen=True)
class Probed(Evidence):
    """A finding that one reading decides."""

    reading: Reading

    @property
    def place(self) -> Place:
        reading = self.reading
        return Place(reading.layer, reading.step, self.run.seed, None, reading.judged_against)


class NonFiniteResult(Probed):
    """The backend made a NaN or an infinity from finite inputs."""

    verdict = "non-finite"


class Fault(Probed):
    """The backward pass, the softmax's axis or the dropout is wrong."""

    verdict = "different"


@dataclass(frozen=True)
class OtherScale(Probed):
    """The call is computed rightly, but with another scale than that of the same site in another arm."""

    verdict = "different"
    other: Reading


@dataclass(frozen=True)
class Measured(Probed):
    """A finding that the size of an error decides."""

    deviation: Deviation

    @property
    def place(self) -> Place:
        return super().place._replace(budget_used=self.deviation.budget_used)


@dataclass(frozen=True)
class OtherFormula(Measured):
    """An error is beyond the budget, and coarser rounding does not explain it."""

    verdict = "different"
    in_float32: bool


@dataclass(frozen=True)
class LostGradient(Measured):
    """Half precision has swamped a gradient, as it would in any fused kernel."""

    verdict = "precision"
    count: int
    readings: int


@dataclass(frozen=True)
class BeyondBudget(Measured):
    """The formula is right, but it rounds more coarsely than a careful kernel."""

    verdict = "precision"
    lost: LostGradient | None


class Sound(Measured):
    """Every reading is within the rounding budget."""

    verdict = "rounding"


def judge_numerics(group: Group) -> dict[str, Evidence]:
    """Each arm's evidence: its own probes, and then its scale and first output beside the baseline's."""
    found = {backend: _from_probes(runs) for backend, runs in group.arms.items()}
    if (baseline := group.baseline) is None or baseline not in found:
        return found
    right = [backend for backend in found if found[backend].has_softmax_formula]
    for backend in right if baseline in right else []:
        if scale := _other_scale(group.arms[backend], group.arms[baseline]):
            if _is_one(scale.reading.figures["scale"]):  # so the baseline is the odd one
                found[baseline] = OtherScale(scale.other.run, scale.other, scale.reading)
            else:
                found[backend] = scale
    if found[baseline].is_softmax:
        for backend, runs in group.arms.items():
            if found[backend].is_softmax:
                found[backend] = _other_output(runs, group.arms[baseline]) or found[backend]
    return found


def find_mismatch(pairs: list[Pair]) -> Mismatch | None:
    """What sets paired runs apart besides their attention. A fact that one of them lacks is no evidence."""
    for pair in pairs:
        ours, theirs = pair
        if ours.is_control or theirs.is_control:  # it differs by one rounding, however fast that grows
            continue
        facts: dict[Mismatch, set[Any]] = {
            "steps": {run.record["steps"] for run in pair},
            "optimizer": {run.record["optimizer"] for run in pair},
            "first weights": {run.record["start"] and run.record["start"]["fingerprint"] for run in pair},
        }
        for mismatch, values in facts.items():
            if len(values - {None}) > 1:
                return mismatch
        if ours.attention_dropout and ours.attention_dropout == theirs.attention_dropout:
            continue  # at the same rate, two kernels still drop different weights
        steps = np.intersect1d(ours.steps, theirs.steps)
        steps = steps[steps <= _EARLY_STEPS]
        if not np.allclose(ours.losses_at(steps), theirs.losses_at(steps), _allowed(pair, *_LOSS_TOLERANCE)):
            return "first losses"
    return None


def _from_probes(runs: list[Run]) -> Evidence:
    """The worst that any layer showed, at any step of any seed."""
    if diverged := next((run for run in runs if run.diverged), None):
        return Diverged(diverged)
    readings = [reading for run in runs for row in run.probes for reading in _readings(run, row)]
    if not readings:
        return Unprobed(next((run for run in runs if run.failed), runs[0]))
    if broken := next((reading for reading in readings if not reading.figures["finite"]), None):
        return NonFiniteResult(broken.run, broken)
    if faulty := next((reading for reading in readings if reading.figures["fault_kind"]), None):
        return Fault(faulty.run, faulty)

    # Where only some sites have the variant, the others run sdpa, and say nothing about it.
    readings = [reading for reading in readings if reading.judged_against != "softmax"] or readings
    if readings[0].judged_against != "itself":
        for in_float32 in (True, False):
            for reading, deviation in _worst_first(readings, in_float32=in_float32):
                if deviation.budget_used > 1 and not deviation.is_rounding:
                    return OtherFormula(reading.run, reading, deviation, in_float32)
    measured, lost = _worst_first(readings), None
    if losing := [(reading, deviation) for reading, deviation in measured if reading.figures.get("lost")]:
        reading, deviation = max(losing, key=lambda found: found[0].figures["lost_error"])
        lost = LostGradient(reading.run, reading, deviation, len(losing), len(readings))
    reading, deviation = measured[0]
    if deviation.budget_used > 1:
        return BeyondBudget(reading.run, reading, deviation, lost)
    return lost or Sound(reading.run, reading, deviation)


def _worst_first(readings: list[Reading], *, in_float32: bool = False) -> list[tuple[Reading, Deviation]]:
    found = [(reading, each) for reading in readings if (each := reading.deviation(in_float32=in_float32))]
    return sorted(found, key=lambda item: -item[1].budget_used)


def _other_scale(runs: list[Run], baseline: list[Run]) -> OtherScale | None:
    """The first site whose scale differs. Sites are matched in order, since a copy may name them otherwise.

    A model can fold its scale into the queries where no call shows it, so the scores must bear it out.
    """
    pairs = [(run, other) for run in runs for other in baseline if run.probes and other.probes]
    run, other = max(pairs, key=lambda pair: pair[0].seed == pair[1].seed)
    first, right = (_readings(each, each.probes[0]) for each in (run, other))
    if len(first) != len(right) or _have_other_models(run, other):
        return None
    for ours, theirs in zip(first, right, strict=True):
        scales, scores = _ratio(ours, theirs, "scale"), _ratio(ours, theirs, "max_score")
        if not _is_one(scales) and abs(math.log(scores / scales)) < abs(math.log(scores)):
            return OtherScale(run, ours, theirs)
    return None


def _ratio(ours: Reading, theirs: Reading, figure: str) -> float:
    """How many times as large our figure is. It is 1, which is no evidence, if either lacks it."""
    one, other = ours.figures.get(figure), theirs.figures.get(figure)
    return abs(one / other) if one and other else 1.0


def _is_one(scale: float) -> bool:
    return math.isclose(scale, 1, rel_tol=_SCALE_TOLERANCE)


def _readings(run: Run, row: Row) -> list[Reading]:
    return [Reading(run, row["step"], *site) for site in row["sites"].items()]


def _have_other_models(run: Run, other: Run) -> bool:
    """Whether `--best-of` has given each a model of its own."""
    return run.tuning is not None and run.tuning != other.tuning and run.tuning.key.startswith("model.")


def _other_output(runs: list[Run], baseline: list[Run]) -> OtherOutput | None:
    """Probes see only the attention calls. A model that differs around them shows in its first output."""
    for run, other in ((run, other) for run in runs for other in baseline if run.seed == other.seed):
        ours, right = run.record["start"], other.record["start"]
        if (
            not ours
            or not right
            or ours["fingerprint"] != right["fingerprint"]
            or _have_other_models(run, other)
        ):
            continue
        ours, right = ours["output"], right["output"]
        if ours and right and len(ours) == len(right) and None not in (*ours, *right):
            gap = math.dist(ours, right) / (math.hypot(*right) or math.inf)
            if gap > _allowed((run, other), *_OUTPUT_TOLERANCE):
                return OtherOutput(run, other, gap)
    return None


def _allowed(pair: Pair, in_float32: float, otherwise: float) -> float:
    is_exact = all(run.dtype == "float32" and not flatten(run.config).get("trainer.tf32") for run in pair)
    return in_float32 if is_exact else otherwise
