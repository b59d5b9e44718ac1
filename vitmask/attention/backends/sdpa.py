"""The `sdpa` backend: torch's fused attention, with an optional pin on the kernel."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from vitmask.errors import AttentionError

KERNELS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "math": SDPBackend.MATH,
}


def sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    kernel: str | None = None,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, whose arguments it takes.

    Args:
        kernel: `flash`, `efficient`, `cudnn` or `math`. One that cannot run the call is an error. By default
            torch chooses.
    """
    if kernel is not None and kernel not in KERNELS:
        raise AttentionError(f"Unknown SDPA kernel {kernel!r}. Choose one of: {', '.join(KERNELS)}.")
    try:
        with nullcontext() if kernel is None else sdpa_kernel(KERNELS[kernel]):
            return F.scaled_dot_product_attention(
                query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
            )
    except RuntimeError as error:
        if kernel is None or isinstance(error, torch.OutOfMemoryError):
            raise
        raise AttentionError(
            f"torch's {kernel} kernel cannot run this call ({query.device.type}, {query.dtype}, query "
            f"{tuple(query.shape)}, {'no' if attn_mask is None else 'a'} mask, dropout {dropout_p}): "
            f"{error} "
            "Pin another attention.kernel, or leave it out to let torch choose."
        ) from error
