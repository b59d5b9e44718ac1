"""`Handwritten`: recognises attention that is written out by hand, from the torch functions that it calls.

A matrix product starts a chain. Each scale, bias, mask, view, cast, softmax and dropout that follows is
noted in its `Scores`, and returns a `Deferred` tensor. A second product, with the values, ends the chain as
one SDPA call, so no score is ever computed. Any other operation computes what was deferred, and ends the
chain as the ordinary code that it was.

A compiler gets the real tensors instead, and drops them itself when nothing uses them.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vitmask.attention._compat import in_func_transform, is_overwritten_unseen, map_tensors
from vitmask.attention.call import Call
from vitmask.attention.handwritten.arithmetic import Arithmetic
from vitmask.attention.handwritten.deferred import METADATA, Deferred, computed, function_name
from vitmask.attention.handwritten.products import PRODUCTS, Operand, Product, as_product
from vitmask.attention.handwritten.scores import OPERATIONS, Scores
from vitmask.errors import AttentionError

# These only look at the scores. They need them computed, and the chain goes on.
_READING = ("amax", "amin", "max", "min", "mean", "std", "logsumexp", "detach", "clone", "cpu")
_REARRANGING = ("view", "transpose", "permute", "mT", "contiguous")
_KEEPING_SCALE = (*_REARRANGING, "to", "float", "half", "bfloat16")
_IN_PLACE_OPERATORS = ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__setitem__")
_SCALED_KEPT = _OBSTACLES_KEPT = 8  # so that the work on each function does not grow with the model


class _Chain:
    """The tensors that one product has led to, what the last of them holds, and what they are made from."""

    def __init__(self, scores: Scores, tensor: Tensor, inputs: list[Tensor]) -> None:
        self.scores, self.tensors, self.inputs = scores, [tensor], inputs
        self.weights: list[Tensor] = []  # those of the tensors that follow the softmax
        self.whole: tuple[Scores, Tensor, Any] | None = None  # with the index, while it follows a corner

    def reads(self, tensor: Any) -> bool:
        """Whether a change to this tensor's memory would reach what is still to be computed."""
        if not isinstance(self.tensors[-1], Deferred) or type(tensor) not in (Tensor, nn.Parameter):
            return any(own is tensor for own in self.inputs)
        memory = tensor.untyped_storage().data_ptr()
        return any(computed(own).untyped_storage().data_ptr() == memory for own in self.inputs)


class _Obstacle:
    """An operation that ended a chain, and the rows and columns of that chain's scores."""

    def __init__(self, operation: str, scores: Scores) -> None:
        self.operation, self.shape = operation, scores.shape[-2:]
        self.has_softmax = scores.softmax_axis is not None  # before it, or since
        # A permutation is seldom to blame, and what takes its result is.
        self.rearranged: Tensor | None = None

    def takes(self, args: tuple[Any, ...]) -> bool:
        return self.rearranged is not None and len(args) > 0 and args[0] is self.rearranged


class _Scaled(NamedTuple):
    """A tensor that was multiplied by a number: a query, perhaps, that is scaled before its product."""

    tensor: Tensor
    factor: float
    source: Tensor | None  # what was multiplied, while that is still as it was


class Handwritten:
    """Runs torch functions for an `Interceptor`, and hands each attention that they amount to to `attend`.

    Args:
        attend: Computes a call. It also gets the arithmetic in which the model would have.
        heads: The site's number of heads, if it is known.
        refusal: For a variant: why the weights may not be used after the call.
        defers: Whether the scores are left uncomputed. An observer of a few images has no need of that.

    Attributes:
        has_missed: Whether the model went on from an obstacle to a softmax and a product of its own.
    """

    def __init__(
        self,
        attend: Callable[[Call, Arithmetic], Tensor],
        heads: int | None = None,
        refusal: str | None = None,
        *,
        defers: bool = True,
    ) -> None:
        self.attend, self.heads, self.refusal, self.defers = attend, heads, refusal, defers
        self.with_grad = torch.is_grad_enabled()
        self.has_missed = False
        self._chains: list[_Chain] = []
        self._obstacles: list[_Obstacle] = []
        self._scaled: list[_Scaled] = []

    def obstacle(self) -> str | None:
        """The first operation that kept a softmax of a product from being attention."""
        for obstacle in self._obstacles:
            if obstacle.has_softmax:
                return obstacle.operation
        return None

    def finish(self, output: Any) -> Any:
        """A site's output, with real tensors for those products that were no attention."""
        unused = [chain.tensors[-1] for chain in self._chains if chain.scores.softmax_axis is None]
        if not any(isinstance(tensor, Deferred) for tensor in unused):
            return output
        return map_tensors(
            lambda tensor: computed(tensor) if any(tensor is t for t in unused) else tensor, output
        )

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, arguments = function_name(func), [*args, *kwargs.values()]
        if name in METADATA:
            return func(*args, **kwargs)
        if torch.is_grad_enabled() != self.with_grad:  # as in an autograd.Function, which needs real tensors
            self._break_chains(name, arguments)
            return func(*args, **kwargs)
        if name in PRODUCTS and (product := as_product(name, args, kwargs)) is not None:
            try:
                return self._multiply(product, func, args, kwargs)
            except TypeError as error:  # which `@` would swallow, and blame on its operands
                said = str(error) if isinstance(error, AttentionError) else f"TypeError: {error}"
                raise AttentionError(said) from error
        operation, in_place = _operation(name), _is_in_place(name) or kwargs.get("inplace") is True
        if in_place and args:
            self._scaled = [scaled._replace(source=None) for scaled in self._scaled]
            self._break_chains(name, [chain.tensors[-1] for chain in self._chains if chain.reads(args[0])])
        chain = self._extended(operation, args, kwargs, in_place) if self._chains and operation else None
        if chain is not None:
            return self._next_tensor(chain, func, args, kwargs, in_place=in_place)
        if name == "__getitem__" and (corner := self._take_corner(args[0], args[1])) is not None:
            return corner
        if name == "__setitem__" and self._put_corner_back(args[0], args[1], args[2]):
            return None
        broken = [] if name in _READING else self._break_chains(name, arguments)
        result = func(*args, **kwargs)
        for obstacle in self._obstacles:
            if operation == "softmax" and tuple(result.shape[-2:]) == obstacle.shape:
                obstacle.has_softmax = True
            elif any(each is obstacle for each in broken) or obstacle.takes(args):
                obstacle.operation = name.strip("_")
                obstacle.rearranged = result if operation in _REARRANGING else None
        if operation is not None and args:
            self._follow_scale(operation, args, result)
        return result

    def _multiply(self, product: Product, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        name = function_name(func)
        for weights, values in ((product.left, product.right), (product.right, product.left)):
            chain = self._chain_ending_in(weights.tensor)
            if (
                chain is None
                or chain.whole is not None
                or chain.scores.softmax_axis is None
                or product.factor != 1
            ):
                continue
            if torch.compiler.is_dynamo_compiling() and any(is_overwritten_unseen(t) for t in chain.tensors):
                self._break_chains("setitem", [weights.tensor])
                continue
            self._break_chains(name, [values.tensor])
            values = values._replace(tensor=computed(values.tensor))
            if product.term is None and (found := chain.scores.attend(product, weights, values, self.heads)):
                return self._complete(chain, *found)
        left, right = product.left.tensor, product.right.tensor
        self._break_chains(name, [left, right, product.term])
        shapes = tuple(left.shape[-2:]), tuple(right.shape[-2:])
        self.has_missed |= any(
            obstacle.has_softmax and obstacle.shape in shapes for obstacle in self._obstacles
        )
        if isinstance(right, nn.Parameter) and right.ndim == 2:  # a layer
            return func(*args, **kwargs)
        (first, one), (second, other) = self._without_scale(product.left), self._without_scale(product.right)
        if (scores := Scores.of(product._replace(left=first, right=second), one * other)) is None:
            return func(*args, **kwargs)
        inputs = [
            each for each in (left, right, first.tensor, second.tensor, product.term) if each is not None
        ]
        self._chains.append(_Chain(scores, self._result(scores, func, args, kwargs), inputs))
        return self._chains[-1].tensors[0]

    def _complete(
        self, chain: _Chain, call: Call, arithmetic: Arithmetic, as_result: Callable[[Tensor], Tensor]
    ) -> Tensor:
        self._chains = [other for other in self._chains if other is not chain]
        for weights in chain.weights:
            if isinstance(weights, Deferred):
                weights.refusal = self.refusal
        return as_result(self.attend(call, arithmetic))

    def _extended(
        self, operation: str, args: tuple[Any, ...], kwargs: dict[str, Any], in_place: bool
    ) -> _Chain | None:
        """The chain that has noted this operation on its last tensor, if one has."""
        place = 0
        if operation == "where" and len(args) == 3 and args[0].dtype == torch.bool:
            place, operation = (1, "where") if isinstance(args[1], Tensor) else (2, "masked_fill")
        elif operation in ("add", "mul") and len(args) == 2 and self._chain_ending_in(args[0]) is None:
            place = 0 if in_place else 1  # `bias += scores` overwrites the bias, which cannot wait
        if len(args) <= place or (chain := self._chain_ending_in(args[place])) is None:
            return None
        others = [*args[:place], *args[place + 1 :]]
        if operation != "to":  # which reads only a dtype
            self._break_chains(operation, [*others, *kwargs.values()])
            others = [computed(other) for other in others]
            chain.inputs += [other for other in others if isinstance(other, Tensor)]
        if operation in ("mul", "div"):
            others = [self._as_number(other) for other in others]
        is_open = any(other is chain for other in self._chains)
        return chain if is_open and chain.scores.apply(operation, others, kwargs) else None

    def _take_corner(self, tensor: Tensor, index: Any) -> Tensor | None:
        """Follow `scores[..., 1:, 1:]`, to which a model adds a bias that leaves out its class token."""
        chain = self._chain_ending_in(tensor)
        if chain is None or chain.whole is not None or (corner := chain.scores.corner(index)) is None:
            return None
        chain.whole, chain.scores = (chain.scores, tensor, index), corner
        if isinstance(tensor, Deferred):  # it will be made from its corner, which must not be made from it
            tensor = tensor.change_in_place(_unchanged, (tensor,), {})
        return self._next_tensor(chain, operator.getitem, (tensor, index), {}, in_place=False)

    def _put_corner_back(self, tensor: Tensor, index: Any, corner: Any) -> bool:
        """Note `scores[index] = corner`, if that is where the corner was taken from."""
        if (chain := self._chain_ending_in(corner)) is None or chain.whole is None:
            return False
        scores, whole, place = chain.whole
        if tensor is not whole or not isinstance(index, tuple) or index != place:
            return False
        if not scores.put_back(chain.scores):
            return False
        chain.whole, chain.scores, chain.tensors = None, scores, [*chain.tensors, whole]
        self._next_tensor(chain, _assigned, (whole, index, corner), {}, in_place=True)
        return True

    def _next_tensor(
        self, chain: _Chain, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *, in_place: bool
    ) -> Tensor:
        last = chain.tensors[-1]
        if not in_place:
            chain.tensors.append(self._result(chain.scores, func, args, kwargs))
        elif isinstance(last, Deferred):
            last.change_in_place(func, args, kwargs)
        else:
            func(*args, **kwargs)
        if chain.scores.softmax_axis is not None:
            chain.weights.append(chain.tensors[-1])
        return chain.tensors[-1]

    def _result(self, scores: Scores, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        device = scores.rows.device
        is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or in_func_transform()
        if not self.defers or is_traced or device.type == "meta":
            return func(*args, **kwargs)
        return Deferred.of(func, args, kwargs, scores.shape, scores.dtype, device)

    def _chain_ending_in(self, tensor: Any) -> _Chain | None:
        for chain in self._chains:
            if chain.tensors[-1] is tensor:
                return chain
        return None

    def _break_chains(self, name: str, arguments: list[Any]) -> list[_Obstacle]:
        """End each chain that has a tensor among the arguments of an operation which it cannot note."""
        if not self._chains:
            return []
        flat = [item for each in arguments for item in (each if isinstance(each, (list, tuple)) else (each,))]
        tensors, kept, obstacles = [item for item in flat if isinstance(item, Tensor)], [], []
        for chain in self._chains:
            if any(own is tensor for own in chain.tensors for tensor in tensors):
                computed(chain.tensors[-1])  # all of it and in order, since some steps may be in place
                obstacles.append(_Obstacle(name.strip("_"), chain.whole[0] if chain.whole else chain.scores))
            else:
                kept.append(chain)
        self._chains, self._obstacles = kept, [*self._obstacles, *obstacles][-_OBSTACLES_KEPT:]
        return obstacles

    def _follow_scale(self, operation: str, args: tuple[Any, ...], result: Any) -> None:
        number = self._as_number(args[1]) if operation in ("mul", "div") and len(args) == 2 else None
        if isinstance(number, (int, float)) and number > 0 and result.is_floating_point():
            is_kept = result is not args[0] and result.dtype == getattr(args[0], "dtype", None)
            factor = number if operation == "mul" else 1 / number
            self._scaled.append(_Scaled(result, factor, args[0] if is_kept else None))
        elif operation in _KEEPING_SCALE and (scaled := self._scaling_of(args[0])) is not None:
            self._scaled.append(_Scaled(result, scaled.factor, None))
        self._scaled = self._scaled[-_SCALED_KEPT:]

    def _as_number(self, factor: Any) -> Any:
        """A constant such as `torch.tensor(width).sqrt()` as the scale that it is.

        Reading it could stall a device or break a graph. Only a variant is worth that: it may normalise the
        query, which would undo a factor that went in there.
        """
        if not isinstance(factor, Tensor) or factor.ndim or factor.requires_grad or factor.is_meta:
            return factor
        is_free = factor.is_cpu and not torch.compiler.is_compiling() and not in_func_transform()
        return factor.item() if is_free or self.refusal is not None else factor

    def _scaling_of(self, tensor: Tensor) -> _Scaled | None:
        for scaled in self._scaled:
            if scaled.tensor is tensor:
                return scaled
        return None

    def _without_scale(self, operand: Operand) -> tuple[Operand, float]:
        """A query from before it was scaled, and that scale, which a backend gets as an argument."""
        if (scaled := self._scaling_of(operand.tensor)) is None:
            return operand._replace(tensor=computed(operand.tensor)), 1.0
        plain = operand.tensor / scaled.factor if scaled.source is None else scaled.source
        return operand._replace(tensor=computed(plain)), scaled.factor


def _operation(name: str) -> str | None:
    """The method of `Scores` for a function such as `mul`, `mul_`, `__mul__`, `__imul__` or `__rmul__`."""
    if name in (*_IN_PLACE_OPERATORS, "__rmul__", "__radd__"):
        return OPERATIONS.get(name[3:-2])
    return OPERATIONS.get(name.strip("_"))


def _is_in_place(name: str) -> bool:
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


def _assigned(tensor: Tensor, index: Any, values: Tensor) -> Tensor:
    tensor[index] = values
    return tensor
