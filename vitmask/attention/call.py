"""The calling convention that every backend shares with torch's SDPA."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vitmask.errors import AttentionError

Backend = Callable[..., Tensor]

PAD_INSTEAD = "Pad them to one length, and pass a mask that blocks the padding."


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
        return default_scale(self.query) if self.scale is None else self.scale

    def needed_options(self) -> list[str]:
        """The optional arguments that would change the result if they were dropped."""
        needed = {
            "attn_mask": self.attn_mask is not None,
            "dropout_p": self.dropout_p != 0,
            "is_causal": self.is_causal,
            "scale": self.scale is not None and abs(self.scale / default_scale(self.query) - 1) > 1e-12,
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

    def with_plain_mask(self, *, allow_is_causal: bool = True) -> "Call":
        """Spell out a `CausalBias`: as `is_causal` where that means the same, and else as a boolean mask."""
        if not is_causal_bias(self.attn_mask):
            return self
        if self.is_causal:
            raise AttentionError(
                "A CausalBias mask cannot be combined with is_causal=True. Pass one of them."
            )
        if allow_is_causal and _diagonal(self.attn_mask) == 0:
            return self._replace(attn_mask=None, is_causal=True)
        return self._replace(attn_mask=plain_mask(self.attn_mask, self.query.device))

    def as_sdpa_sees_it(self) -> "Call":
        """What a backend that is called directly computes: a plain mask, and the dtype of autocast."""
        if self.is_nested():
            raise AttentionError(f"This backend takes no nested tensors. {PAD_INSTEAD}")
        return self.with_plain_mask().as_autocast_sees_it()

    def is_nested(self) -> bool:
        return self.query.is_nested or self.key.is_nested or self.value.is_nested

    def as_autocast_sees_it(self) -> "Call":
        """Cast query, key and value as autocast does on the way into torch's SDPA."""
        device = self.query.device.type
        if device == "meta" or not torch.is_autocast_enabled(device) or self.query.dtype == torch.float64:
            return self
        return self.to(torch.get_autocast_dtype(device))

    def cloned(self) -> "Call":
        """A copy that a backend may change in place."""
        return Call(*(item.clone() if isinstance(item, Tensor) else item for item in self))  # type: ignore[arg-type]

    def to(self, dtype: torch.dtype) -> "Call":
        """The mask keeps its dtype, because the dtype decides which of its values block."""
        if self.query.dtype == self.key.dtype == self.value.dtype == dtype:
            return self
        return self._replace(query=self.query.to(dtype), key=self.key.to(dtype), value=self.value.to(dtype))


OPTIONS = Call._fields[3:]


def default_scale(query: Tensor) -> float:
    """1/sqrt(E). With a width of 0, every score is 0 whatever the scale."""
    return (int(query.shape[-1]) or 1) ** -0.5  # torch.jit.trace gives sizes as tensors


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """A block in which autocast is off. The meta device has none, and refuses to be asked."""
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


def is_causal_bias(mask: Tensor | None) -> bool:
    """Whether it is from `torch.nn.attention.bias`. Importing that module would import the compiler."""
    return any(base.__name__ == "CausalBias" for base in type(mask).__mro__)


def plain_mask(mask: Any, device: torch.device) -> Any:
    """The boolean mask that a `CausalBias` stands for: its own elements mean nothing. Others pass as is."""
    if not is_causal_bias(mask):
        return mask
    return torch.ones(mask.seq_len_q, mask.seq_len_kv, dtype=torch.bool, device=device).tril(_diagonal(mask))


def _diagonal(bias: Any) -> int:
    return 0 if bias.variant.name == "UPPER_LEFT" else bias.seq_len_kv - bias.seq_len_q


def _repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    if heads % tensor.shape[-3]:
        raise AttentionError(
            f"enable_gqa needs the {tensor.shape[-3]} key and value heads to divide the {heads} query heads."
        )
    return tensor.repeat_interleave(heads // tensor.shape[-3], dim=-3)
