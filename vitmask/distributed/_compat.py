"""The private names of torch that the choice of hardware uses. tests/test_compat.py tests each."""

import torch


def cpu_has_bf16() -> bool:
    """Whether an x86 CPU multiplies bf16 natively. torch.cpu.get_capabilities will replace this."""
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
