"""The oracle for a variant: its reference, or else the variant itself, in float64.

No careful kernel exists to measure a budget on. So it is measured by moving the inputs as far as rounding
would, and seeing how far the true results move.
"""

import math
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from vitmask.attention.adapter import Adapter, built_for, signature_of
from vitmask.attention.call import Call
from vitmask.errors import AttentionError, VitmaskError
from vitmask.numerics.oracle import (
    Oracle,
    SoftmaxOracle,
    distance,
    half_factor,
    live_rows,
    norm,
    without_empty_rows,
)
from vitmask.numerics.precision import HALF, noise_like, seeded
from vitmask.numerics.runner import INPUT, Results, Runner, is_parameter
from vitmask.targets import place_of

_EPS = torch.finfo(torch.float32).eps
_FULL_FACTOR = 16  # a formula rounds at every operation, and the measurement only at the inputs
_DRAWS = 2


class VariantOracle(Oracle):
    """The oracle for a variant."""

    def __init__(self, runner: Runner, call: Call, upstream: Tensor) -> None:
        self.call, self.upstream = call, upstream
        if runner.yardstick == "itself":
            self._exact, self._wide = runner.widest_copy(without_empty_rows(call))
        else:
            self._exact, self._wide = reference_of(runner), without_empty_rows(call).to(torch.float64)
        if (mask := self._wide.attn_mask) is not None and mask.is_floating_point():
            self._wide = self._wide._replace(attn_mask=mask.to(self._wide.query.dtype))
        try:
            self.truth = self._results({}, upstream)
        except VitmaskError:
            raise
        except Exception as error:
            raise AttentionError(
                f"{self._exact.backend.name}() fails in {self._wide.query.dtype}{place_of(error)}: "
                f"{type(error).__name__}: {error}. It defines what is right, so it must run in float64."
            ) from error
        # A gradient whose terms cancel is zero, but its error is that of the terms.
        self._terms = norm(self.truth["output"] * upstream)

    @cached_property
    def softmax(self) -> SoftmaxOracle:
        return SoftmaxOracle(self.call, self.upstream)

    @cached_property
    def budgets(self) -> dict[str, float]:
        dtype, in_float32 = self.call.value.dtype, self._sensitivity(_EPS, of_scores=True)
        # A careful kernel's scores are float32, so rounding them to `dtype` must not be in the budget.
        in_half = self._sensitivity(torch.finfo(dtype).eps, of_scores=False) if dtype in HALF else {}
        # A variant may be built on a fused kernel, so it may always lose what that would on these inputs.
        relative_size = norm(self.truth["output"]) / (norm(self.softmax.truth["output"]) or 1)
        budgets = {}
        for part, truth in self.truth.items():
            budget = _FULL_FACTOR * in_float32[part] + self.floor(part)
            if in_half:
                budget += half_factor(part) * (in_half[part] + distance(truth.to(dtype), truth))
                budget += 2 * torch.finfo(dtype).eps * self._terms * is_parameter(part)
            budgets[part] = max(budget, self.softmax.budgets.get(part, 0) * relative_size)
        return budgets

    def floor(self, part: str) -> float:
        size = 1.0
        if is_parameter(part):  # one that scales the scores has them in its terms, offset and all
            size = max(1.0, self.softmax.scores.abs().max().item())
        elif (given := getattr(self._wide, part, None)) is not None:
            size = 1 / (norm(given) / math.sqrt(given.numel()) or 1)
        return _FULL_FACTOR * _EPS * (norm(self.truth[part]) + self._terms * size) + 1e-30

    def _sensitivity(self, eps: float, *, of_scores: bool) -> dict[str, float]:
        """How far each result moves when the inputs do by a rounding. `of_scores` moves query and key too."""
        generator, inputs = seeded(), self._exact.inputs(self._wide)
        if (mask := self._wide.attn_mask) is not None and mask.is_floating_point():
            inputs["mask"] = mask
        parts = [*self._exact.parameters(), "value", *(("query", "key", "mask") if of_scores else ()), INPUT]

        def moved(tensor: Tensor) -> Tensor:
            factor = 1 + eps / 4 * noise_like(tensor, generator)
            return (tensor.detach() * factor).requires_grad_(tensor.requires_grad)

        squares = dict.fromkeys(self.truth, 0.0)
        for _ in range(_DRAWS):
            changed = {part: moved(inputs[part]) for part in parts if part in inputs}
            for part, result in self._results(changed, moved(self.upstream.double())).items():
                squares[part] += distance(result, self.truth[part]) ** 2 / _DRAWS
        return {part: math.sqrt(square) for part, square in squares.items()}

    def _results(self, changed: dict[str, Tensor], upstream: Tensor) -> Results:
        with self._exact.with_inputs(self._wide, changed) as (runner, call):
            results = {part: result.double() for part, result in runner.differentiate(call, upstream).items()}
        return results | {"output": results["output"] * live_rows(self.call)}


def reference_of(runner: Runner) -> Runner:
    """The backend's reference in float64, with copies of the backend's parameters.

    A class gets them by their state keys, and a function as the keyword arguments that it names.
    """
    wide = runner.copy(torch.float64)
    own, context = wide.backend, wide.context
    assert own.reference is not None
    built = own.reference if context is None else built_for(context.site, own.reference)
    if not isinstance(built, nn.Module):
        named = signature_of(built).parameters if own.parameters() else {}
        bound = {name: weight for name, weight in own.parameters().items() if name.replace(".", "_") in named}
        function = partial(built, **{name.replace(".", "_"): weight for name, weight in bound.items()})
        return Runner(Adapter(function).in_context(context), wide.device, bound_parameters=bound)
    reference = Adapter(built).in_context(context).isolated_copy(torch.float64)
    assert reference.module is not None
    if wanted := reference.module.state_dict():
        state = {} if own.module is None else own.module.state_dict()
        if lacking := [key for key in wanted if key not in state or state[key].shape != wanted[key].shape]:
            raise AttentionError(
                f"The reference {reference.name} has `{lacking[0]}`, and {own.name} has none of that name "
                "and shape. Give both the same parameters, so that they can be compared."
            )
        reference.module.load_state_dict({key: state[key] for key in wanted}, assign=True)
    return Runner(reference, wide.device)
