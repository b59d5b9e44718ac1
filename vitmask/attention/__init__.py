"""Attention backends, each called like torch's SDPA, and the means to put one into a model."""

from vitmask.attention.backends.flex import flex
from vitmask.attention.backends.masked_safe.function import masked_safe
from vitmask.attention.backends.reference import reference
from vitmask.attention.backends.sdpa import sdpa
from vitmask.attention.blockwise import blockwise
from vitmask.attention.call import Backend
from vitmask.attention.context import Context, Site
from vitmask.attention.softmax import attention_scores, mask_as_bias, masked_softmax
from vitmask.attention.swap import attention_sites, extra_loss, set_progress, swap_attention

__all__ = [
    "Backend",
    "Context",
    "Site",
    "attention_scores",
    "attention_sites",
    "blockwise",
    "extra_loss",
    "flex",
    "mask_as_bias",
    "masked_safe",
    "masked_softmax",
    "reference",
    "sdpa",
    "set_progress",
    "swap_attention",
]
