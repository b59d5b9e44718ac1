"""`Scores`: what hand-written attention has done to query times key so far, in the terms of an SDPA call."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vitmask.attention.call import Call
from vitmask.attention.handwritten.arithmetic import Arithmetic, Step
from vitmask.attention.handwritten.products import Operand, Product

_BLOCKING = -1e4  # a fill value from here down leaves a weight of exactly zero
_CASTS = {"float": torch.float32, "double": torch.float64, "half": torch.float16, "bfloat16": torch.bfloat16}


class Scores:
    """rows @ columns.mT * scale + bias, where `allowed`, and then perhaps its softmax and dropout.

    Each method that is named after an operation takes that operation's other arguments. It notes it and
    returns True, or returns False if the result would not be softmax attention.

    Attributes:
        shape, dtype: Those of the model's own tensor at this point.
        batch: The leading axes of the product. `rows`, `columns`, `bias` and `allowed` broadcast to them.
        steps: The operations in order, for `Arithmetic`.
    """

    def __init__(self, rows: Tensor, columns: Tensor, dtype: torch.dtype) -> None:
        self.rows, self.columns, self.dtype, self.product_dtype = rows, columns, dtype, dtype
        sizes = zip(rows.shape[:-2], columns.shape[:-2], strict=True)
        self.batch = tuple(theirs if ours == 1 else ours for ours, theirs in sizes)
        self.shape = (*self.batch, rows.shape[-2], columns.shape[-2])
        self.scale, self.fill, self.dropout_p = 1.0, -math.inf, 0.0
        self.bias: Tensor | None = None
        self.allowed: Tensor | None = None
        self.softmax_axis: int | None = None
        self.is_shifted = self.is_transposed = False
        self.steps: list[Step] = []

    @staticmethod
    def of(product: Product, scale: float) -> "Scores | None":
        """The scores that a product starts, if its last two axes come one from each operand.

        `scale` is what the model had multiplied the operands by, and they are without.
        """
        batch, row, column = product.axes[:-2], product.axes[-2], product.axes[-1]
        rows, columns = product.left, product.right
        if row not in rows.axes:
            rows, columns = columns, rows
        if row in columns.axes or column in rows.axes:
            return None
        scores = Scores(
            rows.arranged(batch + row + product.summed),
            columns.arranged(batch + column + product.summed),
            product_dtype(rows.tensor),
        )
        scores.scale = scale
        if product.factor != 1 and not scores.mul(product.factor):
            return None
        return scores if product.term is None or scores.add(product.term.to(scores.dtype)) else None

    def mul(self, other: Any) -> bool:
        if self.softmax_axis is not None:
            return False
        if isinstance(other, Tensor):  # a learned temperature goes into the queries or the keys
            if (factor := self._as_term(other)) is None or 1 not in factor.shape[-2:]:
                return False
            if factor.shape[-1] == 1:
                self.rows = self.rows * factor
            else:
                self.columns = self.columns * factor.mT
            self._promote(other)
        elif other > 0:
            self.scale, factor = self.scale * other, other
        else:
            return False
        self.bias = None if self.bias is None else self.bias * factor
        self.steps.append("scale")
        return True

    def div(self, other: Any) -> bool:
        return (isinstance(other, Tensor) or other > 0) and self.mul(1 / other)

    def add(self, other: Any) -> bool:
        if self.softmax_axis is not None:
            return False
        if isinstance(other, Tensor):  # a number moves every score alike, which the softmax undoes
            if (term := self._as_term(other)) is None:
                return False
            term = term if term.is_floating_point() else term.to(self.dtype)
            self.bias = term if self.bias is None else self.bias + term
            self.steps.append("mask")
            self._promote(other)
        return True

    def sub(self, other: Any) -> bool:
        if isinstance(other, Tensor) and other.shape[-1:] == (1,) and self.softmax_axis is None:
            self.is_shifted = True  # by each row's maximum, as a rule, which a softmax along the rows undoes
            return self._is_matrix() and self._as_term(other) is not None
        return self.add(-other)

    def masked_fill(self, mask: Tensor, value: Any) -> bool:
        return self.where(~mask, value)

    def where(self, condition: Tensor, other: Any) -> bool:
        if self.softmax_axis is not None or isinstance(other, Tensor) or other > _BLOCKING:
            return False
        if (allowed := self._as_term(condition)) is None:
            return False
        self.allowed, self.fill = allowed if self.allowed is None else self.allowed & allowed, other
        self.steps.append("mask")
        return True

    def view(self, *shape: Any) -> bool:
        sizes = list(shape[0] if len(shape) == 1 and isinstance(shape[0], (tuple, list)) else shape)
        if not sizes or isinstance(sizes[0], torch.dtype) or not (count := math.prod(self.shape)):
            return False
        self.shape = tuple(count // -math.prod(sizes) if size == -1 else size for size in sizes)
        return True

    def transpose(self, dim0: int, dim1: int) -> bool:
        if not self._is_matrix() or {self._from_end(dim0), self._from_end(dim1)} != {-2, -1}:
            return False
        if self.is_shifted and self.softmax_axis is None:
            return False
        self.rows, self.columns, self.is_transposed = self.columns, self.rows, not self.is_transposed
        self.shape = (*self.shape[:-2], self.shape[-1], self.shape[-2])
        self.bias = None if self.bias is None else self.bias.mT
        self.allowed = None if self.allowed is None else self.allowed.mT
        self.softmax_axis = None if self.softmax_axis is None else -3 - self.softmax_axis
        return True

    def permute(self, *dims: Any) -> bool:
        order = [self._from_end(dim) for dim in (dims[0] if isinstance(dims[0], (tuple, list)) else dims)]
        if order[:-2] != list(range(-len(order), -2)):
            return False
        return order[-1] == -1 or self.transpose(-2, -1)

    def to(self, dtype: Any = None, non_blocking: bool = False) -> bool:
        dtype = dtype.dtype if isinstance(dtype, Tensor) else dtype
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            return False
        self.dtype = dtype
        self.steps.append(dtype)
        return True

    def softmax(self, dim: int | None = None, dtype: Any = None, _stacklevel: int = 0) -> bool:
        if dim is None or self.softmax_axis is not None or not self._is_matrix() or self._from_end(dim) < -2:
            return False
        if self.is_shifted and self._from_end(dim) != -1:
            return False
        if dtype is not None:
            self.to(dtype)
        elif self.rows.is_cuda and torch.is_autocast_enabled("cuda"):
            self.dtype = torch.promote_types(self.dtype, torch.float32)
        self.softmax_axis = self._from_end(dim)
        self.steps.append("softmax")
        return True

    def dropout(
        self, p: float = 0.5, training: bool = True, inplace: bool = False, train: bool = True
    ) -> bool:
        if not (p and training and train):
            return True
        self.dropout_p = 1 - (1 - self.dropout_p) * (1 - p) if self.dropout_p else p
        return self.softmax_axis is not None

    def corner(self, index: Any) -> "Scores | None":
        """Fresh scores for `[..., row:, column:]`, such as the patches without a class token."""
        if not isinstance(index, tuple) or self.softmax_axis is not None or not self._is_matrix():
            return None
        leading, last = index[:-2], index[-2:]
        if leading != (...,) and leading != (slice(None),) * (len(self.shape) - 2):
            return None
        if len(last) != 2 or not all(
            isinstance(s, slice) and s.stop is None and s.step is None for s in last
        ):
            return None
        corner = Scores(self.rows[..., last[0], :], self.columns[..., last[1], :], self.dtype)
        corner.shape = (*self.shape[:-2], *corner.shape[-2:])
        return corner

    def put_back(self, corner: "Scores") -> bool:
        """Note that a corner is written back to its place, with nothing but biases added to it."""
        has_only_biases = corner.allowed is None and not corner.is_shifted and not corner.is_transposed
        if not has_only_biases or any(step != "mask" for step in corner.steps):
            return False
        rows, columns = corner.rows.shape[-2], corner.columns.shape[-2]
        if corner.shape != (*self.shape[:-2], rows, columns):
            return False
        if corner.bias is not None:
            before = self.shape[-1] - columns, 0, self.shape[-2] - rows, 0
            term = F.pad(corner.bias.expand(*corner.bias.shape[:-2], rows, columns), before)
            self.bias = term if self.bias is None else self.bias + term
            self.steps.append("mask")
        return True

    def apply(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Note the operation of that name, as `OPERATIONS` spells it."""
        if name in _CASTS:
            return self.to(_CASTS[name])
        if name == "mT":
            return self.transpose(-2, -1)
        if name == "contiguous":
            return True
        if any(key not in _KEYWORDS for key in kwargs) or (name == "to" and len(args) > 1):
            return False
        return getattr(self, name)(*args, **kwargs)

    def attend(
        self, product: Product, weights: Operand, values: Operand, heads: int | None
    ) -> tuple[Call, Arithmetic, Callable[[Tensor], Tensor]] | None:
        """The call that the product of these weights and values completes, if it does.

        Also how the model itself computes it, and what turns its output into the result of that product.
        """
        batch_axes, kept = weights.axes[:-2], weights.axes[-2:].replace(product.summed, "")
        width = "".join(axis for axis in values.axes if axis not in weights.axes)
        if not self._is_matrix() or len(kept) != 1 or len(width) != 1 or kept in values.axes:
            return None
        value, batch = values.arranged(batch_axes + product.summed + width), self.shape[:-2]
        if any(size not in (1, own) for size, own in zip(value.shape[:-2], batch, strict=True)):
            return None
        query, key, mask, keys_last = (
            self.rows,
            self.columns,
            self._mask(),
            weights.axes[-1] == product.summed,
        )
        if not keys_last:
            query, key, mask = key, query, None if mask is None else mask.mT

        result_dtype = product_dtype(value)
        dtype = torch.promote_types(self.product_dtype, result_dtype)
        layout = _HeadLayout(batch, heads)
        query, key = (layout.whole(_regrouped(each, self.batch, batch)).to(dtype) for each in (query, key))
        if mask is not None:
            mask = layout.broadcast(_regrouped(mask, self.batch, batch))
            if mask.dtype not in (torch.bool, dtype):
                mask = mask.to(torch.promote_types(dtype, torch.float32))
        call = Call(query, key, layout.whole(value).to(dtype), mask, self.dropout_p, scale=self.scale)
        arithmetic = Arithmetic(
            steps=tuple("values' dtype" if step == result_dtype else step for step in self.steps),
            fill=self.fill,
            over_keys=self.softmax_axis == (-1 if keys_last else -2),
            wide_product=self.product_dtype != result_dtype,
        )

        def as_result(output: Tensor) -> Tensor:
            result = Operand(layout.undone(output), batch_axes + kept + width).arranged(product.axes)
            # A copy, since the model may `view` a product's result, or change it in place.
            return result.to(result_dtype, memory_format=torch.contiguous_format, copy=True)

        return call, arithmetic, as_result

    def _mask(self) -> Tensor | None:
        if self.bias is None or self.allowed is None:
            return self.allowed if self.bias is None else self.bias
        return torch.where(self.allowed, self.bias, -math.inf)

    def _as_term(self, tensor: Tensor) -> Tensor | None:
        """A tensor that broadcasts to the model's view of the scores, as one that broadcasts to ours."""
        if tensor.ndim > len(self.shape):
            return None
        tensor = tensor[(None,) * (len(self.shape) - tensor.ndim)]
        if any(size not in (1, own) for size, own in zip(tensor.shape, self.shape, strict=True)):
            return None
        if self._is_matrix():
            return _regrouped(tensor, self.shape[:-2], self.batch)
        return tensor.expand(self.shape).reshape(*self.batch, self.rows.shape[-2], self.columns.shape[-2])

    def _is_matrix(self) -> bool:
        """Whether the model's view still ends in the rows and the columns."""
        return self.shape[-2:] == (self.rows.shape[-2], self.columns.shape[-2])

    def _from_end(self, dim: int) -> int:
        return dim if dim < 0 else dim - len(self.shape)

    def _promote(self, other: Tensor) -> None:
        self.dtype = torch.promote_types(self.dtype, other.dtype) if other.ndim else self.dtype


# The torch functions that `Scores.apply` may take, each under the name of the method that does.
_NOTED = (
    *("mul", "div", "add", "sub", "masked_fill", "where", "softmax", "dropout"),
    *("view", "transpose", "permute", "mT", "contiguous", "to", *_CASTS),
)
OPERATIONS = {name: name for name in _NOTED} | {
    "multiply": "mul",
    "divide": "div",
    "truediv": "div",
    "true_divide": "div",
    "subtract": "sub",
    "reshape": "view",
    "swapaxes": "transpose",
    "type": "to",
    "type_as": "to",
}
_KEYWORDS = ("other", "mask", "value", "dim", "dtype", "_stacklevel", "p", "training", "train", "inplace")


def product_dtype(operand: Tensor) -> torch.dtype:
    """The dtype of a matrix product of this operand, under autocast too."""
    kind = operand.device.type
    is_cast = kind != "meta" and torch.is_autocast_enabled(kind) and operand.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if is_cast else operand.dtype


class _HeadLayout:
    """The way from a model's own batch axes to SDPA's (batch, heads), and back.

    A single axis holds each image's heads side by side, as in torch. Of three or more, that of the heads
    is known by its size.
    """

    def __init__(self, batch: tuple[int, ...], heads: int | None) -> None:
        fitting = [axis for axis in range(1, len(batch)) if batch[axis] == heads and len(batch) > 2]
        self.batch, self.axis = batch, fitting[-1] if fitting else len(batch) - 1
        if len(batch) >= 2:
            self.moved = (*batch[: self.axis], *batch[self.axis + 1 :], batch[self.axis])
            heads = batch[self.axis]
        else:
            self.moved = batch
            heads = heads if heads and math.prod(batch) % heads == 0 else 1
        self.flat = (math.prod(batch) // heads, heads)

    def broadcast(self, tensor: Tensor) -> Tensor:
        moved = tensor.movedim(self.axis, -3) if len(self.batch) > 2 else tensor
        return _regrouped(moved, self.moved, self.flat)

    def whole(self, tensor: Tensor) -> Tensor:
        tensor = self.broadcast(tensor)
        return tensor if tensor.shape[:2] == self.flat else tensor.expand(*self.flat, -1, -1)

    def undone(self, output: Tensor) -> Tensor:
        output = _regrouped(output, self.flat, self.moved)
        return output.movedim(-3, self.axis) if len(self.batch) > 2 else output


def _regrouped(tensor: Tensor, old: tuple[int, ...], new: tuple[int, ...]) -> Tensor:
    """Matrices that broadcast to the batch axes `old`, for a view with `new`. It copies only if it must."""
    while old and new and old[-1] == new[-1]:
        old, new = old[:-1], new[:-1]
    if not old and not new:
        return tensor
    rest = tensor.shape[len(old) :]
    if math.prod(tensor.shape[: len(old)]) == 1:
        return tensor.reshape(*(1 for _ in new), *rest)
    return tensor.expand(*old, *rest).reshape(*new, *rest)
