"""`Arithmetic`: a model's own hand-written attention as a backend, so that the probes can judge it."""

from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vitmask.attention.call import default_scale, without_autocast

Step = str | torch.dtype  # "scale", "mask", "softmax", "values' dtype", or a cast to that dtype


class Arithmetic(NamedTuple):
    """The operations between the two products, in the model's order and dtypes, for inputs of any shape.

    Attributes:
        steps: Without a "scale" among them, the query is scaled before the product.
        fill: What the model puts where a boolean mask blocks.
        over_keys: Whether its softmax runs over the keys, as it should.
        wide_product: Whether it multiplies query and key in float32, whatever their dtype.
    """

    steps: tuple[Step, ...]
    fill: float
    over_keys: bool
    wide_product: bool

    def handwritten(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        scale: float | None = None,
    ) -> Tensor:
        scale, wide = default_scale(query) if scale is None else scale, _at_least_float32(query.dtype)
        with without_autocast(query.device) if self.wide_product else nullcontext():
            query, key = (query.to(wide), key.to(wide)) if self.wide_product else (query, key)
            query, scale = (query, scale) if "scale" in self.steps else (query * scale, 1.0)
            scores = query @ key.mT
        for step in self.steps:
            if step == "scale":
                scores, scale = scores * scale, 1.0
            elif step in ("mask", "softmax") and attn_mask is not None and (scale == 1 or step == "softmax"):
                is_bias = attn_mask.is_floating_point()
                scores = scores + attn_mask if is_bias else scores.masked_fill(~attn_mask, self.fill)
                attn_mask = None
            if step == "softmax":
                scores = scores.softmax(-1 if self.over_keys else -2)
            elif step == "values' dtype":
                scores = scores.to(value.dtype)
            elif isinstance(step, torch.dtype):
                scores = scores.to(wide if step == torch.float32 else step)
        return F.dropout(scores, dropout_p).to(value.dtype) @ value


def _at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
