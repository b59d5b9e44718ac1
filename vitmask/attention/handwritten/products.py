"""Matrix products in one notation, whether they are written with `@`, `bmm`, `baddbmm` or `einsum`."""

from typing import Any, NamedTuple

from torch import Tensor

PRODUCTS = ("matmul", "__matmul__", "bmm", "mm", "baddbmm", "einsum")
_BATCH_AXES = "0123456789"  # labels that no einsum equation can hold


class Operand(NamedTuple):
    """A tensor with a label for each axis, as in einsum."""

    tensor: Tensor
    axes: str

    def arranged(self, axes: str) -> Tensor:
        """A view with these axes. Those that it lacks get size 1."""
        if axes == self.axes:
            return self.tensor
        tensor = self.tensor.permute([self.axes.index(axis) for axis in axes if axis in self.axes])
        return tensor[tuple(slice(None) if axis in self.axes else None for axis in axes)]


class Product(NamedTuple):
    """`factor` * the sum over the axis `summed` of `left` * `right`, plus any `term`."""

    left: Operand
    right: Operand
    summed: str
    axes: str  # of the result
    factor: float = 1.0
    term: Tensor | None = None


def as_product(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Product | None:
    """The call of a torch function as a product of two batches of matrices, if that is what it is."""
    if name == "einsum":
        return _from_einsum(args)
    if name == "baddbmm" and len(args) == 3 and "out" not in kwargs:
        beta = kwargs.get("beta", 1)
        term = None if beta == 0 else args[0] if beta == 1 else beta * args[0]
        return _from_equation("bij,bjk->bik", args[1], args[2], kwargs.get("alpha", 1.0), term)
    if len(args) == 2 and not kwargs:
        return _from_equation("...ij,...jk->...ik", args[0], args[1])
    return None


def _from_einsum(args: tuple[Any, ...]) -> Product | None:
    tensors = args[1] if len(args) == 2 and isinstance(args[1], (list, tuple)) else args[1:]
    if not isinstance(args[0], str) or "->" not in args[0] or len(tensors) != 2:
        return None
    return _from_equation(args[0].replace(" ", ""), tensors[0], tensors[1])


def _from_equation(
    equation: str, left: Any, right: Any, factor: float = 1.0, term: Tensor | None = None
) -> Product | None:
    if not all(isinstance(tensor, Tensor) and _is_dense_matrix(tensor) for tensor in (left, right)):
        return None
    inputs, output = equation.split("->")
    operands, most = [], 0
    for tensor, axes in zip((left, right), inputs.split(","), strict=True):
        hidden = tensor.ndim - len(axes) + 3 if "..." in axes else 0
        operands.append(Operand(tensor, axes.replace("...", _batch_axes(hidden))))
        most = max(most, hidden)
    output, (first, second) = output.replace("...", _batch_axes(most)), operands
    summed = [axis for axis in first.axes + second.axes if axis not in output]
    is_plain = all(len(set(axes)) == len(axes) == tensor.ndim for tensor, axes in operands)
    if not is_plain or len(summed) != 2 or summed[0] != summed[1] or len(output) < 2:
        return None
    return Product(first, second, summed[0], output, factor, term)


def _batch_axes(count: int) -> str:
    return _BATCH_AXES[len(_BATCH_AXES) - count :]


def _is_dense_matrix(tensor: Tensor) -> bool:
    return tensor.ndim >= 2 and tensor.is_floating_point() and not tensor.is_nested and not tensor.is_sparse
