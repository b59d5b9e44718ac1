"""The judge: whether a result is within the rounding budget, rounded more coarsely, or another formula's.

Size cannot tell the last two apart: a scale that is 0.05% off costs less than TF32 does. But a formula's
error follows the inputs smoothly, and a rounding error is drawn anew whenever they move. So the backend runs
again on inputs that are moved a little, and the two errors are compared.

Two whole models have no oracle between them. They are held to a fixed tolerance, at the end of this file.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from operator import attrgetter
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from vitmask.attention import masked_safe, reference
from vitmask.attention.adapter import Adapter
from vitmask.attention.call import Backend, Call
from vitmask.numerics.oracle import (
    Deviation,
    Oracle,
    SoftmaxOracle,
    VariantOracle,
    distance,
    live_rows,
    norm,
    without_empty_rows,
)
from vitmask.numerics.precision import HALF
from vitmask.numerics.runner import Results, Runner, random_upstream

Parts = Literal["all", "output", "gradients"]

_STRETCH = 1.0137  # two or three steps of bf16, so that every rounding falls differently
_BLURRED = 0.02  # from this error of the textbook formula, scores lie too far apart for a small move to cross
_BF16_STEP = 2**-8
_FEW_NUMBERS = 64  # too few to compare two errors by, as in a parameter for each head
_GROSS = 0.5  # against itself, a smaller error is no fault: a kink, as in top-k, makes rounding look like one

_LOST = 0.1  # the relative error from which a gradient counts as lost
_NEGLIGIBLE = 1e-3  # of the largest gradient of the call
_ALTERNATIVES: dict[str, Backend] = {
    "masked_safe": masked_safe,
    "reference_upcast": partial(reference, upcast=True),
}

# In float64 it allows for constants that are kept in float32.
_MODEL_TOLERANCE = {torch.float64: 1e-6, torch.float32: 5e-5, torch.float16: 1e-2, torch.bfloat16: 6e-2}


class Verdict(Enum):
    """What a backend's error on one call amounts to."""

    WITHIN_BUDGET = auto()
    COARSER_ROUNDING = auto()
    OTHER_FORMULA = auto()
    NOT_FINITE = auto()


class GradientError(NamedTuple):
    """The query, key or value gradient with the largest relative error.

    A fused backward pass subtracts a term made from the rounded output. When the keys share a large offset,
    and the values another, that rounding swamps the query gradient: it is lost. The budget is measured on
    the same arithmetic, so it grows with this error and cannot show it.
    """

    part: str
    error: float
    bias: float  # 1 if every token has the same error, which adds up in the weights; near 0 if they cancel

    @property
    def is_lost(self) -> bool:
        return self.error >= _LOST


@dataclass(frozen=True)
class Judgement:
    """The verdict on a backend for one call, and the evidence for it."""

    verdict: Verdict
    culprit: Deviation  # the output if that is off, since the gradients then follow it, and else the worst
    deviations: list[Deviation]  # of the judged results, the output first
    results: Results
    oracle: Oracle

    @property
    def worst(self) -> Deviation:
        return max(self.deviations, key=attrgetter("budget_used"))

    def gradient_error(self) -> GradientError:
        return _gradient_error(self.results, self.oracle.truth)

    def better_backend(self, device: torch.device) -> tuple[str, float] | None:
        """The first built-in backend that keeps the gradients on this very call, and its error."""
        oracle, call, upstream = self.oracle, self.oracle.call, self.oracle.upstream
        for name, backend in _ALTERNATIVES.items() if oracle is oracle.softmax else ():
            results = Runner(Adapter(backend), device, autocast=True).differentiate(call, upstream)
            if (error := _gradient_error(results, oracle.truth).error) < _LOST / 2:
                return name, error
        return None


def judge(
    runner: Runner,
    call: Call,
    upstream: Tensor | None = None,
    parts: Parts = "all",
    may_round: bool = True,
    lazy: bool = False,
) -> Judgement:
    """Run a backend forward and backward on one call, and compare it with its oracle.

    Args:
        runner: The backend.
        call: Its inputs. Any `dropout_p` must be too small to drop anything.
        upstream: The gradient of the output. By default it is random.
        parts: The results that count.
        may_round: Without it, the backend was exact on ordinary inputs, and gets no benefit of the doubt
            on hard ones.
        lazy: Within the budget, an upper bound will do for the share of it that is used.
    """
    found = _by_budget(runner, call, upstream, parts, lazy)
    if found.verdict != Verdict.OTHER_FORMULA:
        return found
    is_slight = found.oracle.deviation("output", found.results["output"]).error <= _GROSS
    if not (runner.yardstick == "itself" and is_slight) and not _fits_three_tf32_passes(found):
        # A real upstream gradient may reach a single token, which is too few to judge by.
        sample = found if upstream is None else _by_budget(runner, call, None, parts)
        if not _is_rounding(runner, call, sample, may_round):
            return found
    return replace(found, verdict=Verdict.COARSER_ROUNDING)


def _by_budget(
    runner: Runner, call: Call, upstream: Tensor | None, parts: Parts, lazy: bool = False
) -> Judgement:
    """A first judgement, in which any finite error beyond the budget counts as another formula."""
    upstream = random_upstream(call) * live_rows(call) if upstream is None else upstream
    results, oracle = _results_and_oracle(runner, call, upstream, lazy)
    output, *gradients = (oracle.deviation(part, results[part]) for part in oracle.truth if part in results)
    judged = {"output": [output], "gradients": gradients, "all": [output, *gradients]}[parts]
    is_off = parts != "gradients" and output.budget_used > 1
    culprit = output if is_off else max(judged, key=attrgetter("budget_used"))
    beyond = Verdict.NOT_FINITE if culprit.error == math.inf else Verdict.OTHER_FORMULA
    verdict = Verdict.WITHIN_BUDGET if culprit.budget_used <= 1 else beyond
    return Judgement(verdict, culprit, judged, results, oracle)


def _results_and_oracle(
    runner: Runner, call: Call, upstream: Tensor, lazy: bool = False
) -> tuple[Results, Oracle]:
    results, exact = runner.differentiate(call, upstream), call._replace(dropout_p=0.0)
    results["output"] = results["output"] * live_rows(call)  # a NaN on a fully masked row still counts
    if runner.yardstick == "softmax":
        return results, SoftmaxOracle(exact, upstream)
    return results, VariantOracle(runner, exact, upstream, lazy=lazy)


def _fits_three_tf32_passes(found: Judgement) -> bool:
    """Whether the error is as small as that of a float32 kernel on tensor cores.

    They cut each partial sum toward zero. So their error grows with the length, and is as smooth as a
    formula's: in emulation it reaches 2 budgets at 197 tokens, and 10 at 1,025.
    """
    call = found.oracle.call
    tokens = max(call.query.shape[-2], call.key.shape[-2])
    return call.value.dtype == torch.float32 and found.worst.budget_used <= 2 + tokens / 64


def _is_rounding(runner: Runner, call: Call, found: Judgement, may_round: bool) -> bool:
    """Whether rounding explains every error that is beyond the budget."""
    oracle, results, dtype = found.oracle, found.results, call.value.dtype
    beyond = [deviation for deviation in found.deviations if deviation.budget_used > 1]
    if found.worst.error == math.inf:
        return False
    textbook = _errors_of_textbook(oracle.softmax)
    if may_round and textbook["output"] > _BLURRED:
        truth = oracle.truth["output"]
        return distance(results["output"], truth) <= 3 * textbook["output"] * norm(truth)
    moved_upstream = (oracle.upstream * _STRETCH).to(dtype).to(oracle.upstream.dtype)
    again, moved = _results_and_oracle(runner, _stretched(call), moved_upstream)

    def explained(deviation: Deviation) -> bool:
        part = deviation.part
        error = results[part].double() - oracle.truth[part]
        drawn_anew = distance(again[part].double() - moved.truth[part], error) / 2**0.5
        is_small = error.numel() < _FEW_NUMBERS and len(beyond) > 1
        smoothness = 0.0 if is_small else norm(error) / max(drawn_anew, 1e-300)
        size = deviation.error / max(textbook.get(part, max(textbook.values())), _BF16_STEP)
        is_noise = smoothness <= 2.5 and (dtype in HALF or size <= 8)
        # Tensor cores cut bits off, which shrinks every product alike. And a few near ties can stay put.
        return is_noise or (smoothness <= 10 and size <= 1.5)

    return all(map(explained, beyond))


def _errors_of_textbook(oracle: SoftmaxOracle) -> dict[str, float]:
    """The relative errors of the plain formula in bf16: the coarsest arithmetic that people train in."""
    call = without_empty_rows(oracle.call).to(torch.bfloat16)
    results = Runner(Adapter(reference), call.query.device).differentiate(call, oracle.upstream)
    results["output"] = results["output"] * live_rows(oracle.call)
    return {part: oracle.deviation(part, results[part]).error for part in oracle.truth}


def _stretched(call: Call) -> Call:
    """The call with every input moved a little. The scores stay as they are, so a formula's error does."""
    if (mask := call.attn_mask) is not None and mask.is_floating_point():
        is_blocked = mask <= torch.finfo(mask.dtype).min
        mask = torch.where(is_blocked, mask, mask * _STRETCH).detach().requires_grad_(mask.requires_grad)
    return Call(call.query * _STRETCH, call.key / _STRETCH, call.value * _STRETCH, mask, *call[4:])


def _gradient_error(results: Results, truth: Results) -> GradientError:
    parts = [part for part in ("query", "key", "value") if part in results]
    floor = _NEGLIGIBLE * max(norm(truth[part]) for part in parts) + 1e-300
    errors = {part: distance(results[part], truth[part]) / max(norm(truth[part]), floor) for part in parts}
    part = max(parts, key=errors.__getitem__)
    error = results[part].double() - truth[part]
    bias = norm(error.mean(-2)) * error.shape[-2] ** 0.5 / (norm(error) or 1)
    return GradientError(part, errors[part], bias)


def model_tolerance(dtypes: Iterable[torch.dtype]) -> float:
    """The relative error that counts as rounding between two models that compute in these dtypes."""
    return max(_MODEL_TOLERANCE.get(dtype, 0) for dtype in (torch.float64, *dtypes))


def relative_error(actual: Tensor, truth: Tensor, floor: float = 0.0) -> float:
    """The size of the difference over that of the truth; infinite if shapes, NaNs or infinities differ."""
    if actual.shape != truth.shape:
        return math.inf
    gap = widened(actual) - widened(truth)
    kinds = torch.isnan, torch.isposinf, torch.isneginf
    if not gap.sum().isfinite() and not all(torch.equal(kind(actual), kind(truth)) for kind in kinds):
        return math.inf
    return (size := rms(gap)) and size / (max(rms(truth), floor) or size)


def rms(tensor: Tensor) -> float:
    """The root of the mean square, with what is not finite as zero."""
    return widened(tensor).nan_to_num(0, 0, 0).square().mean().sqrt().item() if tensor.numel() else 0.0


def widened(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))
