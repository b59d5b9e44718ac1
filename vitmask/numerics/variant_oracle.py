"""The oracle for a variant: its reference, or else the variant itself, in float64.

No careful kernel exists to measure a budget on. So it is measured by moving the inputs as far as rounding
would, and seeing how far the true results move.
"""

import functools
import math

import torch
from torch import Tensor

from vitmask.attention.adapter import Adapter, built_for, name_of, signature_of
from vitmask.attention.call import Call
from vitmask.errors import AttentionError, VitmaskError
from vitmask.numerics.differentiate import INPUT, PARAMETER, Results, run_seeded
from vitmask.numerics.oracle import Deviation, Oracle, distance, half_factor, norm, visible
from vitmask.numerics.precision import HALF
from vitmask.targets import place_of

_EPS = torch.finfo(torch.float32).eps
_FULL_FACTOR = 16  # a formula rounds at every operation, and the measurement only at the inputs
_DRAWS = 2


def oracle_for(backend: Adapter, call: Call, upstream: Tensor) -> "Oracle | VariantOracle":
    backend = backend.for_call(call)
    return VariantOracle(backend, call, upstream) if backend.variant else Oracle(call, upstream)


def widest_copy(backend: Adapter, call: Call) -> tuple[Adapter, Call]:
    """Copies of both in float64, or in float32 if the backend cannot run in that."""
    try:
        with torch.no_grad():
            (wide := backend.isolated_copy(torch.float64))(call.to(torch.float64))
        return wide, call.to(torch.float64)
    except Exception:
        return backend.isolated_copy(torch.float32), call.to(torch.float32)


def reference_of(backend: Adapter) -> Adapter:
    """The backend's reference in float64, with copies of the backend's parameters.

    A class gets them by their state keys, and a function as the keyword arguments that it names.
    """
    assert backend.reference is not None
    own = backend.isolated_copy(torch.float64)
    built = backend.reference if own.context is None else built_for(own.context.site, backend.reference)
    if not isinstance(built, torch.nn.Module):
        return _WithParameters(built, own)
    reference = Adapter(built).in_context(own.context).isolated_copy(torch.float64)
    assert reference.module is not None
    if wanted := reference.module.state_dict():
        state = {} if own.module is None else own.module.state_dict()
        if lacking := [key for key in wanted if key not in state or state[key].shape != wanted[key].shape]:
            raise AttentionError(
                f"The reference {reference.name} has `{lacking[0]}`, and {own.name} has none of that name "
                "and shape. Give both the same parameters, so that they can be compared."
            )
        reference.module.load_state_dict({key: state[key] for key in wanted}, assign=True)
    return reference


class _WithParameters(Adapter):
    def __init__(self, function: object, owner: Adapter) -> None:
        assert callable(function)
        named = signature_of(function).parameters if owner.parameters() else {}
        self._given = {name: p for name, p in owner.parameters().items() if name.replace(".", "_") in named}
        keywords = {name.replace(".", "_"): parameter for name, parameter in self._given.items()}
        super().__init__(functools.partial(function, **keywords))
        self.context = owner.context

    def parameters(self) -> dict[str, Tensor]:
        return self._given


class VariantOracle:
    """A judge of a variant's results, for one call and one upstream gradient."""

    def __init__(self, backend: Adapter, call: Call, upstream: Tensor) -> None:
        self.call, self.upstream, self._live = call, upstream, visible(call).any(-1, keepdim=True)
        wide = call._replace(attn_mask=without_empty_rows(call))
        if backend.reference is None:
            self._exact, self._wide = widest_copy(backend, wide)
        else:
            self._exact, self._wide = reference_of(backend), wide.to(torch.float64)
        if (mask := self._wide.attn_mask) is not None and mask.is_floating_point():
            self._wide = self._wide._replace(attn_mask=mask.to(self._wide.query.dtype))
        try:
            self.truth = self._results()
        except VitmaskError:
            raise
        except Exception as error:
            raise AttentionError(
                f"{name_of(self._exact.backend)}() fails in {self._wide.query.dtype}{place_of(error)}: "
                f"{type(error).__name__}: {error}. It defines what is right, so it must run in float64."
            ) from error
        self.softmax = Oracle(call, upstream)
        # A gradient whose terms cancel is zero, but its error is that of the terms.
        self._terms = norm(self.truth["output"] * upstream)

    @functools.cached_property
    def _in_float32(self) -> dict[str, float]:
        return self._sensitivity(_EPS, of_scores=True)

    def judge(self, results: Results, dtype: torch.dtype) -> list[Deviation]:
        """Compare results that were computed in `dtype`."""
        return [
            Deviation.of(part, results[part], self.truth[part], budget, self._floor(part))
            for part, budget in self.budgets(dtype).items()
            if part in results
        ]

    def budgets(self, dtype: torch.dtype) -> dict[str, float]:
        """How far from the truth each result may be."""
        # A careful kernel's scores are float32, so rounding them to `dtype` must not be in the budget.
        in_half = self._sensitivity(torch.finfo(dtype).eps, of_scores=False) if dtype in HALF else {}
        # A variant may be built on a fused kernel, so it may always lose what that would on these inputs.
        relative_size = norm(self.truth["output"]) / (norm(self.softmax.truth["output"]) or 1)
        of_kernel = {part: budget * relative_size for part, budget in self.softmax.budgets(dtype).items()}
        budgets = {}
        for part, truth in self.truth.items():
            budget = _FULL_FACTOR * self._in_float32[part] + self._floor(part)
            if in_half:
                budget += half_factor(part) * (in_half[part] + distance(truth.to(dtype), truth))
                budget += 2 * torch.finfo(dtype).eps * self._terms * part.startswith(PARAMETER)
            budgets[part] = max(budget, of_kernel.get(part, 0))
        return budgets

    def _floor(self, part: str) -> float:
        if part.startswith(PARAMETER):  # one that scales the scores has them in its terms, offset and all
            size = max(1.0, self.softmax.scores.abs().max().item())
        else:
            size = 1 / (_root_mean_square(getattr(self._wide, part, None)) or 1)
        return _FULL_FACTOR * _EPS * (norm(self.truth[part]) + self._terms * size) + 1e-30

    def _sensitivity(self, eps: float, *, of_scores: bool) -> dict[str, float]:
        """How far each result moves when the inputs do by a rounding. `of_scores` moves query and key too."""
        generator = torch.Generator().manual_seed(0)

        def moved(tensor: Tensor) -> Tensor:
            noise = torch.randn(tensor.shape, generator=generator, device="cpu").to(tensor)
            return (tensor.detach() * (1 + eps / 4 * noise)).requires_grad_(tensor.requires_grad)

        squares = dict.fromkeys(self.truth, 0.0)
        fields = ("value", "query", "key", "attn_mask") if of_scores else ("value",)
        inputs = {name: item for name in fields if (item := getattr(self._wide, name)) is not None}
        originals = {parameter: parameter.data for parameter in self._exact.parameters().values()}
        for _ in range(_DRAWS):
            for parameter, original in originals.items():
                parameter.data = moved(original)
            call = self._wide._replace(**{k: moved(v) for k, v in inputs.items() if v.is_floating_point()})  # type: ignore[arg-type]
            backend, context = self._exact, self._exact.context
            if context is not None and INPUT in self.truth:
                backend = backend.in_context(context.with_input(moved(context.input)))
            for part, result in self._results(backend, call, moved(self.upstream.double())).items():
                squares[part] += distance(result, self.truth[part]) ** 2 / _DRAWS
        for parameter, original in originals.items():
            parameter.data = original
        return {part: math.sqrt(square) for part, square in squares.items()}

    def _results(
        self, backend: Adapter | None = None, call: Call | None = None, upstream: Tensor | None = None
    ) -> Results:
        results = run_seeded(
            backend or self._exact, call or self._wide, self.upstream if upstream is None else upstream
        )
        return {part: result.double() for part, result in results.items()} | {
            "output": results["output"].double() * self._live
        }


def without_empty_rows(call: Call) -> Tensor | None:
    """The mask, so that it blocks the same in any dtype and a plain formula meets no 0/0."""
    live = visible(call).any(-1, keepdim=True)
    if (mask := call.attn_mask) is None or mask.dtype == torch.bool:
        return mask if mask is None or live.all() else mask | ~live
    opened = mask.detach().masked_fill(mask == torch.finfo(mask.dtype).min, -torch.inf)
    return (opened if live.all() else torch.where(live, opened, 0)).requires_grad_(mask.requires_grad)


def _root_mean_square(tensor: Tensor | None) -> float:
    return 0.0 if tensor is None else norm(tensor) / math.sqrt(tensor.numel())
