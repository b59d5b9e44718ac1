"""The calling convention that every backend shares with torch's SDPA."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vitmask.errors import AttentionError, UnsupportedArgumentError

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


def name_of(backend: Backend) -> str:
    inner = getattr(backend, "func", backend)  # see through functools.partial
    return getattr(inner, "__name__", type(inner).__name__)


class Adapter:
    """Calls a function that may take only some of SDPA's arguments, and never drops a needed one."""

    def __init__(self, backend: Backend) -> None:
        if not callable(backend):
            raise AttentionError(
                f"An attention backend is a function called like torch's SDPA, but got {backend!r}. "
                "Pass the function itself, such as vitmask.attention.masked_safe."
            )
        self.backend = backend
        self.name = name_of(backend)
        self.named, self.takes_any = _accepted_options(backend)
        # What the user bound with functools.partial must not be overwritten by the model's defaults.
        self.bound = tuple(getattr(backend, "keywords", ()))

    def __call__(self, call: Call) -> Tensor:
        needed = call.needed_options()
        options: dict[str, Any] = {}
        for name in OPTIONS:
            if name in needed and name not in self.named and not self.takes_any:
                raise UnsupportedArgumentError(
                    f"This attention call needs `{name}`, but {self.name}() does not take it. "
                    f"Add `{name}` to its signature, with the meaning it has in torch's SDPA."
                )
            if name in needed or (name in self.named and name not in self.bound):
                options[name] = getattr(call, name)
        return self.backend(call.query, call.key, call.value, **options)


def _accepted_options(backend: Backend) -> tuple[tuple[str, ...], bool]:
    """The SDPA options that the signature names, and whether it has **kwargs."""
    try:
        signature = inspect.signature(backend.forward if isinstance(backend, torch.nn.Module) else backend)
    except ValueError:  # builtins, such as torch's own SDPA
        return (), True
    parameters = signature.parameters
    named = tuple(name for name in OPTIONS if name in parameters)
    try:
        signature.bind(None, None, None, **dict.fromkeys(named))
    except TypeError as error:
        raise AttentionError(
            f"{name_of(backend)}{signature} cannot be called like torch's SDPA: {error}. It must take "
            f"query, key and value, then any of {', '.join(OPTIONS)}. Other arguments need a value."
        ) from None
    return named, any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
