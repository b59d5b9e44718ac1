"""The calling convention that every backend shares with torch's SDPA."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from vitmask.errors import AttentionError

Backend = Callable[..., Tensor]


class Call(NamedTuple):
    """The arguments of one attention call. B, H, L, S, E are batch, heads, queries, keys and width."""

    query: Tensor  # (B, H, L, E)
    key: Tensor  # (B, H, S, E)
    value: Tensor  # (B, H, S, Ev)
    attn_mask: Tensor | None = None  # broadcasts to (B, H, L, S)
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    def softmax_scale(self) -> float:
        return self.query.shape[-1] ** -0.5 if self.scale is None else self.scale

    def needed_options(self) -> list[str]:
        """The optional arguments that would change the result if they were dropped."""
        default_scale = self.query.shape[-1] ** -0.5
        needed = {
            "attn_mask": self.attn_mask is not None,
            "dropout_p": self.dropout_p != 0,
            "is_causal": self.is_causal,
            "scale": abs(self.softmax_scale() - default_scale) > 1e-12 * default_scale,
            "enable_gqa": self.enable_gqa and self.query.shape[-3] != self.key.shape[-3],
        }
        return [name for name, is_needed in needed.items() if is_needed]

    def with_repeated_heads(self) -> "Call":
        """Spell out grouped-query attention: each key head serves consecutive query heads."""
        if not self.enable_gqa:
            return self
        key = _repeat_heads(self.key, self.query.shape[-3])
        value = _repeat_heads(self.value, self.query.shape[-3])
        return self._replace(key=key, value=value, enable_gqa=False)

    def as_autocast_sees_it(self) -> "Call":
        """Cast query, key and value as autocast does on the way into torch's SDPA."""
        device = self.query.device.type
        if not torch.is_autocast_enabled(device) or self.query.dtype == torch.float64:
            return self
        return self.to(torch.get_autocast_dtype(device))

    def cloned(self) -> "Call":
        """A copy that a backend may change in place."""
        return Call(*(item.clone() if isinstance(item, Tensor) else item for item in self))  # type: ignore[arg-type]

    def to(self, dtype: torch.dtype) -> "Call":
        """The mask keeps its dtype, because the dtype decides which of its values block."""
        return self._replace(query=self.query.to(dtype), key=self.key.to(dtype), value=self.value.to(dtype))


OPTIONS = Call._fields[3:]


def _repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    if heads % tensor.shape[-3]:
        raise AttentionError(
            f"enable_gqa needs the {tensor.shape[-3]} key and value heads to divide the {heads} query heads."
        )
    return tensor.repeat_interleave(heads // tensor.shape[-3], dim=-3)
