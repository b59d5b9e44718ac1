"""Attention backends, each called like torch's SDPA, and the means to put one into a model."""

from vitmask.attention.contract import Backend
from vitmask.attention.fused import sdpa
from vitmask.attention.routing import attention_sites, swap_attention
from vitmask.attention.safe import masked_safe
from vitmask.attention.softmax import masked_softmax
from vitmask.attention.textbook import reference

__all__ = [
    "Backend",
    "attention_sites",
    "masked_safe",
    "masked_softmax",
    "reference",
    "sdpa",
    "swap_attention",
]
