"""The `flex` backend: torch's FlexAttention, with a `score_mod` and a `mask_mod`."""

import functools
import logging
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from vitmask.attention._compat import always_compiled, map_tensors, tensors_in
from vitmask.attention.call import plain_mask
from vitmask.attention.softmax import attention_scores, mask_as_bias, masked_softmax

Modifier = Callable[..., Tensor]


def flex(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
    *,
    score_mod: Modifier | None = None,
    mask_mod: Modifier | None = None,
) -> Tensor:
    """FlexAttention on a GPU. Elsewhere, and in float64, the same two functions on the whole score matrix.

    Args:
        score_mod: (score, batch, head, q_idx, kv_idx) -> the new score.
        mask_mod: (batch, head, q_idx, kv_idx) -> whether that query may see that key.
    """
    attn_mask = plain_mask(attn_mask, query.device)
    if kernel_name(query) == "flex":
        return _fused(query, key, value, attn_mask, scale, score_mod, mask_mod)
    if not query.is_cuda and not torch.compiler.is_compiling():
        _say_dense()
    scores = attention_scores(query, key, scale)  # (B, H, L, S)
    indices = [torch.arange(size, device=query.device) for size in scores.shape]
    if score_mod is not None:
        scores = _for_every_score(score_mod, takes_score=True)(scores, *indices)
    bias = mask_as_bias(attn_mask) + scores.new_zeros(())
    if mask_mod is not None:
        bias = torch.where(_for_every_score(mask_mod, takes_score=False)(*indices), bias, -torch.inf)
    bias = torch.where(scores == -torch.inf, -torch.inf, bias)  # a score_mod may block a whole row too
    return masked_softmax(scores, bias).to(value.dtype) @ value


def kernel_name(query: Tensor) -> str:
    """What computes the call: `flex`, torch's compiled kernel, or `dense`, the whole score matrix."""
    return "flex" if query.is_cuda and query.dtype != torch.float64 else "dense"


vars(flex).update(variant=True, kernel_name=kernel_name)


def _for_every_score(modifier: Modifier, *, takes_score: bool) -> Modifier:
    """A modifier of scalars, as FlexAttention takes it, mapped over the four axes of the scores."""
    for axis in (3, 2, 1, 0):
        of_indices = tuple(0 if other == axis else None for other in range(4))
        modifier = torch.vmap(modifier, (0, *of_indices) if takes_score else of_indices)
    return modifier


def _fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    scale: float | None,
    score_mod: Modifier | None,
    mask_mod: Modifier | None,
) -> Tensor:
    from torch.nn.attention.flex_attention import flex_attention

    shape, modify = (*query.shape[:3], key.shape[2]), score_mod
    if attn_mask is not None:
        bias = torch.as_tensor(mask_as_bias(attn_mask)).expand(shape)

        def modify(score: Tensor, *indices: Tensor) -> Tensor:
            return (score if score_mod is None else score_mod(score, *indices)) + bias[indices]

    blocks = None if mask_mod is None else _block_mask(mask_mod, shape, query.device)
    # Under autocast, a norm may have left the query and the key in float32.
    arguments = query.to(value.dtype), key.to(value.dtype), value, modify, blocks, scale
    if torch.compiler.is_compiling():
        return flex_attention(*arguments)
    compiled = _compiled(flex_attention)
    with always_compiled():
        return compiled(*arguments)


@functools.cache
def _compiled(function: Any) -> Any:
    return torch.compile(function, fullgraph=True)  # so that it raises where it would build the scores


def _block_mask(mask_mod: Modifier, shape: tuple[int, ...], device: torch.device) -> Any:
    """The blocks that `mask_mod` leaves. They are found once, unless it reads a tensor, which may change."""
    if torch.compiler.is_compiling() or (formula := _Formula.of(mask_mod)) is None:
        return _new_block_mask(mask_mod, shape, device)
    batch, heads = (size if f"<{axis}>" in formula else 1 for axis, size in enumerate(shape[:2]))
    # What is made in inference mode cannot be saved for a backward pass.
    key = formula, torch.is_inference_mode_enabled()
    return _kept_block_mask(mask_mod, (batch, heads, *shape[2:]), device, key)


def _new_block_mask(mask_mod: Modifier, shape: tuple[int, ...], device: torch.device, *_: Hashable) -> Any:
    from torch.nn.attention.flex_attention import create_block_mask

    batch, heads, queries, keys = shape
    return create_block_mask(mask_mod, batch, heads, queries, keys, device)


_kept_block_mask = functools.lru_cache(maxsize=64)(_new_block_mask)


class _Formula(TorchFunctionMode):
    """What a `mask_mod` computes, with the numbers that it uses now. <0> to <3> stand for its indices."""

    def __init__(self) -> None:
        self.tensors, self.steps = list(torch.zeros(4, dtype=torch.int32, device="cpu")), list[Any]()

    @classmethod
    def of(cls, mask_mod: Modifier) -> str | None:
        """The formula, or None if it reads a tensor of its own."""
        try:
            with cls() as formula:
                result = mask_mod(*formula.tensors)
            return repr([*formula.steps, formula.name(result)])
        except (LookupError, RuntimeError):  # the second, if it divides by an index
            return None

    def name(self, tensor: Tensor) -> str:
        return {id(known): f"<{place}>" for place, known in enumerate(self.tensors)}[id(tensor)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.steps.append((func.__name__, map_tensors(self.name, (args, kwargs))))
        result = func(*args, **kwargs or {})
        self.tensors += tensors_in(result)
        return result


@functools.cache
def _say_dense() -> None:
    logging.getLogger("vitmask").warning(
        "FlexAttention has no backward pass on a CPU, so flex applies score_mod and mask_mod densely."
    )
