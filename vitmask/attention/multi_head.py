"""`nn.MultiheadAttention` on its SDPA path, even when it is asked for its weights."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from vitmask.attention.adapter import Adapter
from vitmask.attention.call import Call
from vitmask.attention.scores import attention_scores
from vitmask.attention.softmax import masked_softmax
from vitmask.errors import AttentionError


def without_weights(options: dict[str, Any]) -> dict[str, Any]:
    """The options of `multi_head_attention_forward` that compute the same output by calling SDPA."""
    if not options["need_weights"]:
        return options
    # is_causal is only a hint beside a mask, and the path that returns weights goes by the mask.
    return options | {
        "need_weights": False,
        "is_causal": options["is_causal"] and options["attn_mask"] is None,
    }


def weights_of(call: Call, backend: Adapter, *, average: bool, is_batched: bool) -> "Tensor | NoWeights":
    """What `need_weights=True` returns: the softmax of that call's scores, before any dropout."""
    if backend.variant:
        return NoWeights()
    scores = attention_scores(call.query, call.key)
    if call.is_causal:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(future, -torch.inf)
    weights = masked_softmax(scores, call.attn_mask)
    weights = (weights.mean(dim=1) if average else weights).to(call.query.dtype)
    return weights if is_batched else weights.squeeze(0)


class NoWeights:
    """Stands for a variant's weights, which only it knows. Most callers ask by default and never look."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        self.refuse()

    @classmethod
    def __torch_function__(cls, *call: Any) -> NoReturn:
        cls.refuse()

    @staticmethod
    def refuse(*operands: Any) -> NoReturn:
        raise AttentionError(
            "nn.MultiheadAttention cannot return the weights of an attention variant, which are no plain "
            "softmax. Call it with need_weights=False, or leave it out with swap_attention(..., sites=[...])."
        )

    __getitem__ = __add__ = __sub__ = __mul__ = __rmul__ = __truediv__ = __matmul__ = refuse
