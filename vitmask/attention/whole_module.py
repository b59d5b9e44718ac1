"""Backends with `whole_module = True`, which take the place of an attention module, projections and all.

The stock module stays as an empty shell, so that the model can call it as before. To the probes and to
`check`, such a backend is attention with one head whose values are the module's input.
"""

import dis
import inspect
import itertools
from typing import Any

import torch
from torch import Tensor, nn

from vitmask.attention.call import Call
from vitmask.attention.context import LEAVE_OUT, Site
from vitmask.attention.sites import BACKEND
from vitmask.attention.softmax import mask_as_bias
from vitmask.errors import AttentionError

_MASKS = ("attn_mask", "attention_mask")


class Shell:
    """How one stock module is called and what it returns, for the backend that replaces it."""

    def __init__(self, module: nn.Module, site: Site) -> None:
        self.title = f"{site.name or 'The model'} ({type(module).__name__})"
        if (part := _part_beside_attention(module)) is not None:
            raise AttentionError(
                f"{self.title} holds {part} as well as attention, which a whole_module backend would drop. "
                f"Choose a model whose attention is a module of its own, or {LEAVE_OUT}."
            )
        forward = inspect.unwrap(type(module).forward)
        self.names = list(inspect.signature(forward).parameters)[1:]
        self.is_multi_head = isinstance(module, nn.MultiheadAttention)
        self.batch_first = module.batch_first if self.is_multi_head else True
        self.results = 2 if self.is_multi_head else _length_of_result(forward)
        if self.results is None:
            raise AttentionError(
                f"{self.title} may return a tuple of any length, so a whole_module backend cannot stand in "
                "for it. Make its forward end in `return output` or `return output, weights`."
            )

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        given = dict(zip(self.names[: len(args)], args, strict=True)) | kwargs
        tokens = given.pop(self.names[0])
        if self.is_multi_head:
            given = {name: item for name, item in given.items() if item is not tokens}
        if not isinstance(tokens, Tensor) or tokens.ndim != 3:
            raise AttentionError(
                f"A whole_module backend takes (batch, tokens, width), and {self.title} is given something "
                f"else. Use a backend that is called like SDPA, or {LEAVE_OUT}."
            )
        tokens = tokens if self.batch_first else tokens.transpose(0, 1)
        mask = self._multi_head_mask(given, len(tokens)) if self.is_multi_head else None
        for name in _MASKS:
            mask = given.pop(name, mask)
        for name, item in given.items():
            if isinstance(item, (Tensor, tuple)) or (name == "is_causal" and item and mask is None):
                raise AttentionError(
                    f"{self.title} is also given `{name}`, which a whole_module backend would drop. Use a "
                    f"model that passes only tokens and a mask, such as timm's ViT, or {LEAVE_OUT}."
                )
        one_head = tokens[:, None]
        return Call(one_head, one_head, one_head, mask)

    def result(self, output: Tensor) -> Any:
        """The backend's output as the stock module would return it. It has no weights to return beside it."""
        tokens = output[:, 0] if self.batch_first else output[:, 0].transpose(0, 1)
        return (tokens, *(None for _ in range(self.results - 1))) if self.results else tokens

    @staticmethod
    def _multi_head_mask(given: dict[str, Any], batch: int) -> Tensor | None:
        """Its two masks, in which True blocks, as one that means what it does to SDPA."""
        mask, padding = given.pop("attn_mask", None), given.pop("key_padding_mask", None)
        masks = [] if padding is None else [padding[:, None, None]]
        masks += [] if mask is None else [mask if mask.ndim == 2 else mask.unflatten(0, (batch, -1))]
        biases = [mask_as_bias(~each if each.dtype == torch.bool else each) for each in masks]
        return sum(biases[1:], biases[0]) if biases else None  # type: ignore[return-value]


def empty(module: nn.Module) -> None:
    """Remove a module's own parameters, buffers and layers, so that nothing counts or saves them."""
    members = (
        module.named_children(),
        module.named_parameters(recurse=False),
        module.named_buffers(recurse=False),
    )
    for name in [name for named in members for name, _ in named if name != BACKEND]:
        setattr(module, name, None)


def _part_beside_attention(module: nn.Module) -> str | None:
    children = dict(module.named_children())
    if any("mlp" in name.lower() for name in children):
        return "an MLP"
    layers = [child for child in children.values() if next(child.parameters(), None) is not None]
    return "the norm of its input" if layers and "Norm" in type(layers[0]).__name__ else None


def _length_of_result(forward: Any) -> int | None:
    """How many values `forward` returns as a tuple: 0 if it returns no tuple, and None if that is unclear."""
    code = list(dis.get_instructions(forward))
    returned = code[max(index for index, each in enumerate(code) if each.opname == "RETURN_VALUE") - 1]
    if returned.opname == "BUILD_TUPLE":
        return returned.argval
    tuples = {
        after.argval
        for before, after in itertools.pairwise(code)
        if before.opname == "BUILD_TUPLE" and after.opname == "STORE_FAST"
    }
    is_tuple = returned.opname.startswith("LOAD_FAST") and returned.argval in tuples
    return None if is_tuple or "tuple" in str(forward.__annotations__.get("return")).lower() else 0
