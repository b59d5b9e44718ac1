"""What every kernel of `masked_safe` is given, and what it gives back."""

from typing import NamedTuple, Protocol

from torch import Tensor

# Of query, key, value and mask. The last is None unless `mask_needs_grad`.
Gradients = tuple[Tensor, Tensor, Tensor, Tensor | None]


class KernelCall(NamedTuple):
    """A checked call in four dimensions, none of them empty. Any tensor may have any strides."""

    query: Tensor  # (B, H, L, E)
    key: Tensor  # (B, H, S, E)
    value: Tensor  # (B, H, S, Ev)
    mask: Tensor | None  # (B or 1, H or 1, L or 1, S or 1), boolean or of any float dtype
    seeds: Tensor | None  # (B, H, 2), int32, as in dropout.py; None without dropout
    dropout_p: float
    is_causal: bool  # query i sees keys 0 to i, as far as the mask allows
    scale: float
    mask_needs_grad: bool

    def without_idle_gradient(self) -> "KernelCall":
        """Softmax ignores a shift of a whole row, so a mask of one column has a gradient of exactly zero."""
        is_idle = self.mask_needs_grad and self.mask is not None and self.mask.shape[3] == 1
        return self._replace(mask_needs_grad=False) if is_idle else self


class Kernel(Protocol):
    """Each result is laid out by `empty_result`, and every element of it is written."""

    def refusal(self, call: KernelCall) -> str | None:
        """Why it cannot take the call, as in "it takes head widths up to 128". It reads no tensor's data."""

    def forward(self, call: KernelCall) -> tuple[Tensor, Tensor]:
        """The output, and `row_stats`: (B, H, L, 2) in float32, for this kernel's own backward pass."""

    def backward(self, call: KernelCall, upstream: Tensor, output: Tensor, row_stats: Tensor) -> Gradients:
        """The mask's gradient is contiguous, of the mask's shape, and float32 (float64 for such queries)."""
