"""The oracle: the right answer in float64, and how far from it rounding alone can lead.

The error budget is measured, not fixed: the same inputs go through the arithmetic of a careful fused kernel,
and a backend may be a small multiple worse than that. So the budget follows the dtype, the length and the
size of the scores. The softmax here shares no code with the backends: `Call` only holds the inputs.
"""

import math
from abc import ABC, abstractmethod
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vitmask.attention._compat import map_tensors
from vitmask.attention.adapter import Adapter, built_for, is_whole_module, name_of, signature_of
from vitmask.attention.call import Call
from vitmask.errors import AttentionError, VitmaskError
from vitmask.numerics.precision import HALF, noise_like, seeded, without_tf32
from vitmask.numerics.runner import INPUT, SHARED, Results, Runner, copier, is_parameter, isolated
from vitmask.numerics.stacks import inner_backends, rounding_around_inner, rounds_for_kernel
from vitmask.targets import place_of

# In float32 the order of summation matters more, and a real fault is still far outside.
_FULL_FACTOR = 8
_VARIANT_FACTOR = 16  # a formula rounds at every operation, and the measurement only at the inputs
_EPS = torch.finfo(torch.float32).eps
_FLOOR = 8 * _EPS
_DRAWS = 2


class Deviation(NamedTuple):
    """How far one result is from the truth."""

    part: str  # a key of `Results`
    error: float  # norm of the difference over norm of the truth
    budget_used: float  # above 1, rounding does not explain it; infinite for a NaN


class Oracle(ABC):
    """The true results for one call and one upstream gradient, and the error that the call's dtype allows."""

    call: Call
    upstream: Tensor
    truth: Results

    @property
    @abstractmethod
    def softmax(self) -> "SoftmaxOracle":
        """The oracle for plain attention on the same inputs."""

    @property
    @abstractmethod
    def budgets(self) -> dict[str, float]:
        """How far from the truth each result may be."""

    @abstractmethod
    def floor(self, part: str) -> float:
        """The error that a result may have when its true value cancels to zero."""

    def deviation(self, part: str, result: Tensor) -> Deviation:
        if not math.isfinite(gap := distance(result, self.truth[part])):
            return Deviation(part, math.inf, math.inf)
        error = gap / max(norm(self.truth[part]), self.floor(part))
        return Deviation(part, error, gap / self._budget_for(part, gap))

    def _budget_for(self, part: str, gap: float) -> float:
        return self.budgets[part]


class SoftmaxOracle(Oracle):
    """The oracle for softmax attention. It also has the true `scores` and `weights`."""

    def __init__(self, call: Call, upstream: Tensor) -> None:
        self.call, self.upstream = call, upstream
        self.truth, self.scores, self.weights = _attend(call, upstream, torch.float64, torch.float64)
        self._term_sizes = _term_sizes(_spelled_out(call, torch.float64), upstream, self.weights)

    @property
    def softmax(self) -> "SoftmaxOracle":
        return self

    @cached_property
    def budgets(self) -> dict[str, float]:
        # float64 gets float32's budget, since correct code often takes its softmax in float32.
        is_half = (dtype := self.call.value.dtype) in HALF
        careful, _, _ = _attend(self.call, self.upstream, torch.float32, dtype if is_half else torch.float32)
        return {
            part: (_half_factor(part) if is_half else _FULL_FACTOR) * distance(careful[part], truth)
            + self.floor(part)
            for part, truth in self.truth.items()
        }

    def floor(self, part: str) -> float:
        return _FLOOR * self._term_sizes[part] + 1e-30


class VariantOracle(Oracle):
    """The oracle for a variant: its reference, or else the variant itself, in float64.

    No careful kernel exists to measure a budget on. So it is measured by moving the inputs as far as
    rounding would, and seeing how far the true results move. That takes several more passes, which a `lazy`
    oracle spares while an error fits the rest of the budget. Its `budget_used` is then an upper bound.
    """

    def __init__(self, runner: Runner, call: Call, upstream: Tensor, *, lazy: bool = False) -> None:
        self.call, self.upstream, self._runner, self._is_lazy = call, upstream, runner, lazy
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
        if dtype not in HALF:
            return self._budgets_from(in_float32, {})
        # A careful kernel's scores are float32, so rounding them to `dtype` must not be in the budget.
        moved, handed = (
            self._sensitivity(torch.finfo(dtype).eps, of_scores=False),
            self._cost_of_handing_over(),
        )
        in_half = {part: max(moved[part], handed.get(part, 0)) for part in moved}
        return self._budgets_from(in_float32, in_half)

    @cached_property
    def _least_budgets(self) -> dict[str, float]:
        return self._budgets_from({}, {})

    def _budget_for(self, part: str, gap: float) -> float:
        return least if self._is_lazy and gap <= (least := self._least_budgets[part]) else self.budgets[part]

    def _cost_of_handing_over(self) -> dict[str, float]:
        """How far each result moves because a wrapper, such as RoPE, must round what its `inner` gets."""
        if not inner_backends(self._runner):
            eps = torch.finfo(self.call.value.dtype).eps
            return (
                self._sensitivity(eps, of_scores=True) if rounds_for_kernel(self._runner, self.call) else {}
            )
        runner, call = self._runner.widest_copy(without_empty_rows(self.call))
        exact = runner.differentiate(call, self.upstream)
        rounded = rounding_around_inner(runner, self.call.value.dtype).differentiate(call, self.upstream)
        return {part: distance(rounded[part], exact[part]) for part in exact}

    def _budgets_from(self, in_float32: dict[str, float], in_half: dict[str, float]) -> dict[str, float]:
        dtype = self.call.value.dtype
        # A variant may be built on a fused kernel, so it may always lose what that would on these inputs.
        relative_size = norm(self.truth["output"]) / (norm(self.softmax.truth["output"]) or 1)
        budgets = {}
        for part, truth in self.truth.items():
            budget = _VARIANT_FACTOR * in_float32.get(part, 0) + self.floor(part)
            if dtype in HALF:
                budget += _half_factor(part) * (in_half.get(part, 0) + distance(truth.to(dtype), truth))
                budget += 2 * torch.finfo(dtype).eps * self._terms * is_parameter(part)
            budgets[part] = max(budget, self.softmax.budgets.get(part, 0) * relative_size)
        return budgets

    def floor(self, part: str) -> float:
        size = 1.0
        if is_parameter(part):  # one that scales the scores has them in its terms, offset and all
            size = max(1.0, self.softmax.scores.abs().max().item())
        elif (given := getattr(self._wide, part, None)) is not None:
            size = 1 / (norm(given) / math.sqrt(given.numel()) or 1)
        return _VARIANT_FACTOR * _EPS * (norm(self.truth[part]) + self._terms * size) + 1e-30

    def _sensitivity(self, eps: float, *, of_scores: bool) -> dict[str, float]:
        """How far each result moves when the inputs do by a rounding. `of_scores` moves query and key too."""
        generator, inputs = seeded(), self._exact.inputs(self._wide)
        if (mask := self._wide.attn_mask) is not None and mask.is_floating_point():
            inputs["mask"] = mask
        parts = [*self._exact.parameters(), "value", *(("query", "key", "mask") if of_scores else ()), INPUT]
        parts += [part for part in inputs if part.startswith(SHARED)]

        def moved(tensor: Tensor) -> Tensor:
            factor = 1 + eps / 4 * noise_like(tensor, generator)
            return (tensor.detach() * factor).requires_grad_(tensor.requires_grad)

        squares = dict.fromkeys(self.truth, 0.0)
        for _ in range(_DRAWS):
            changed = {part: moved(inputs[part]) for part in parts if part in inputs}
            with _Float32Angles():
                results = self._results(changed, moved(self.upstream.double()))
            for part, result in results.items():
                squares[part] += distance(result, self.truth[part]) ** 2 / _DRAWS
        return {part: math.sqrt(square) for part, square in squares.items()}

    @without_tf32()  # for a variant that runs in nothing wider than float32
    def _results(self, changed: dict[str, Tensor], upstream: Tensor) -> Results:
        with self._exact.with_inputs(self._wide, changed) as (runner, call):
            results = {part: result.double() for part, result in runner.differentiate(call, upstream).items()}
        return results | {"output": results["output"] * live_rows(self.call)}


class _Float32Angles(TorchFunctionMode):
    """Rounds the argument of each sine and cosine to float32.

    RoPE's angles grow with the position, and their rounding with them. No input's rounding stands for that.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and getattr(func, "__name__", "") in ("sin", "cos", "polar"):
            *others, angles = args
            args = *others, angles.float().double() if angles.dtype == torch.float64 else angles
        return func(*args, **kwargs or {})


def reference_of(runner: Runner) -> Runner:
    """The backend's reference in float64, with copies of the backend's parameters.

    A class gets them by their state keys, and a function as the keyword arguments that it names.
    """
    wide = runner.copy(torch.float64)
    own, context = wide.backend, wide.context
    assert own.reference is not None
    if context is not None and runner.shared_by_reference is not None:
        context.shared = map_tensors(copier(wide.device, torch.float64), runner.shared_by_reference)
    built = own.reference if context is None else built_for(context.site, own.reference)
    if own.is_whole_module != is_whole_module(built):
        whole, other = (own.backend, built) if own.is_whole_module else (built, own.backend)
        raise AttentionError(
            f"{name_of(whole)} is a whole module and {name_of(other)} is not, so they cannot be compared. A "
            "whole module's reference is a class with whole_module = True and the same parameters."
        )
    if not isinstance(built, nn.Module):
        named = signature_of(built).parameters if own.parameters() else {}
        bound = {name: weight for name, weight in own.parameters().items() if name.replace(".", "_") in named}
        function = partial(built, **{name.replace(".", "_"): weight for name, weight in bound.items()})
        return Runner(Adapter(function).in_context(context), wide.device, bound_parameters=bound)
    reference = isolated(Adapter(built).in_context(context), wide.device, torch.float64)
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


def _half_factor(part: str) -> int:
    """FlashAttention's tests allow twice a baseline's error on outputs and three times on gradients."""
    return 2 if part == "output" else 3


def visible(call: Call) -> Tensor:
    """Which keys each query may see; broadcasts to (B, H, L, S)."""
    shape = (call.query.shape[-2], call.key.shape[-2])
    allowed = torch.ones(shape, dtype=torch.bool, device=call.query.device)
    if call.is_causal:
        allowed = allowed.tril()
    if (mask := call.attn_mask) is None:
        return allowed
    if mask.dtype == torch.bool:
        return allowed & mask
    return allowed & (mask != -torch.inf) & (mask != torch.finfo(mask.dtype).min)


def live_rows(call: Call) -> Tensor:
    """Which queries may see any key; broadcasts to (B, H, L, 1). The others' output is a convention."""
    return visible(call).any(-1, keepdim=True)


def without_empty_rows(call: Call) -> Call:
    """The call with a mask that blocks the same in any dtype, and in which a plain formula meets no 0/0."""
    if (mask := call.attn_mask) is None:
        return call
    live = live_rows(call)
    if mask.dtype == torch.bool:
        return call if live.all() else call._replace(attn_mask=mask | ~live)
    opened = mask.detach().masked_fill(mask == torch.finfo(mask.dtype).min, -torch.inf)
    opened = opened if live.all() else torch.where(live, opened, 0)
    return call._replace(attn_mask=opened.requires_grad_(mask.requires_grad))


def _scale(call: Call) -> float:
    return 1 / math.sqrt(call.query.shape[-1]) if call.scale is None else call.scale


def _spelled_out(call: Call, dtype: torch.dtype) -> Call:
    """The call in `dtype`, with a key and a value head for each query head."""
    query, key, value = (tensor.to(dtype) for tensor in call[:3])
    if call.enable_gqa:
        heads = torch.arange(query.shape[-3], device=query.device)
        key, value = (
            tensor.index_select(-3, heads * tensor.shape[-3] // len(heads)) for tensor in (key, value)
        )
    return call._replace(query=query, key=key, value=value, enable_gqa=False)


@torch.no_grad()
@without_tf32()
def _attend(
    original: Call, upstream: Tensor, work: torch.dtype, storage: torch.dtype
) -> tuple[Results, Tensor, Tensor]:
    """Attention and its gradients, accumulated in `work` and rounded to `storage` wherever a kernel must."""

    def rounded(tensor: Tensor) -> Tensor:
        return tensor.to(storage).to(work)

    call = _spelled_out(original, work)
    query, key, value, mask = call[:4]
    scale, upstream, blocked = _scale(call), upstream.to(work), ~visible(call)

    def with_mask(scores: Tensor) -> Tensor:
        biased = scores + mask.to(work) if mask is not None and mask.is_floating_point() else scores
        return biased.masked_fill(blocked, -torch.inf)

    scores = query @ key.mT * scale  # (B, H, L, S)
    logits = with_mask(scores)
    peak = logits.amax(-1, keepdim=True).nan_to_num(nan=torch.nan, neginf=0.0)
    exponentials = (logits - peak).exp()
    total = exponentials.sum(-1, keepdim=True).clamp(min=1)  # below 1 only on a fully blocked row
    output = rounded(rounded(exponentials) @ value / total)

    if work != torch.float64:
        # A kernel computes the scores again for backward, and need not add them up in the same order.
        logits = with_mask((query * scale).flip(-1) @ key.flip(-1).mT)
    weights = (logits - (peak + total.log())).exp()
    grad_scores = rounded(weights * (upstream @ value.mT - (upstream * output).sum(-1, keepdim=True)))
    grads = {
        "query": _sum_like(grad_scores @ key * scale, original.query),
        "key": _sum_like(grad_scores.mT @ query * scale, original.key),
        "value": _sum_like(rounded(weights).mT @ upstream, original.value),
    }
    if mask is not None and mask.requires_grad:
        grads["mask"] = grad_scores.sum_to_size(mask.shape)
    results = {"output": output} | {name: rounded(grad) for name, grad in grads.items()}
    return results, scores.masked_fill(blocked, 0.0), weights


def _sum_like(grad: Tensor, source: Tensor) -> Tensor:
    if source.ndim > 2 and source.shape[-3] != grad.shape[-3]:  # grouped or broadcast heads
        grad = grad.unflatten(-3, (source.shape[-3], -1)).sum(-3)
    return grad.sum_to_size(source.shape)


@torch.no_grad()
def _term_sizes(call: Call, upstream: Tensor, weights: Tensor) -> dict[str, float]:
    """The norm each result would have if its terms did not cancel.

    When one key takes all the weight, the true query gradient is zero but its rounding error is not.
    """
    query, key, value, upstream = (
        tensor.double().square().sum(-1, keepdim=True) for tensor in (*call[:3], upstream)
    )
    squared = weights.square()
    grad_scores = squared * (upstream * value.mT / call.value.shape[-1])
    sums = {
        "output": squared * value.mT,
        "value": squared * upstream,
        "mask": grad_scores,
        "query": grad_scores * key.mT * _scale(call) ** 2,
        "key": grad_scores * query * _scale(call) ** 2,
    }
    return {part: math.sqrt(terms.sum().item()) for part, terms in sums.items()}


def norm(tensor: Tensor) -> float:
    return torch.linalg.vector_norm(tensor).item()


def distance(actual: Tensor, truth: Tensor) -> float:
    return norm(actual.double() - truth)
