"""torch's own float64 attention as the judge, the inputs that it judges, and the kernels to run them on."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from vitmask.attention import masked_safe

EMULATED = ["-I", str(Path(__file__).with_name("emulated")), "-O1"]
HAS_16_LANES = torch.backends.cpu.get_cpu_capability() == "AVX512"
OTHER_CPUS = {  # the instructions, and the compiler's flags
    "4 lanes": ["fma", "-O1"],
    "8 or 16 lanes": ["fma", "-D__AVX__" if HAS_16_LANES else "-D__AVX512F__", "-O1"],
    "emulated avx512_bf16": ["avx512_bf16", *EMULATED],
    "emulated amx": ["amx", *EMULATED],
}
C_KERNELS = ["this cpu", *OTHER_CPUS]
PORTABLE_KERNELS = ["one tile", "many tiles"]
DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


def reaches(kernel, dtype):
    if "emulated" in kernel:
        return dtype == torch.bfloat16
    return kernel in PORTABLE_KERNELS or dtype != torch.float64


def on_kernels(*dtypes, kernels=(*PORTABLE_KERNELS, *C_KERNELS)):
    """Run a test on every kernel of `masked_safe` for CPUs, with each `dtype` that reaches that kernel."""
    pairs = [(kernel, dtype) for kernel in kernels for dtype in dtypes if reaches(kernel, dtype)]
    return pytest.mark.parametrize("dtype", pairs, indirect=True, ids=lambda pair: f"{pair[0]}-{pair[1]}")


def kernel_of(tensors, **options):
    """The name of the kernel that `masked_safe` runs for a call."""
    return masked_safe(*(tensor.detach().requires_grad_() for tensor in tensors), **options).grad_fn.kernel


def in_c(*inputs, **options):
    output = masked_safe(*inputs, **options)
    assert output.grad_fn.kernel.startswith("cpu_")
    return output


def qkv(batch=(2, 3), queries=9, keys=11, width=8, value_width=None, dtype=torch.float32, spread=1.0):
    query = torch.randn(*batch, queries, width) * spread
    key = torch.randn(*batch, keys, width)
    value = torch.randn(*batch, keys, value_width or width)
    return [tensor.to(dtype) for tensor in (query, key, value)]


def run(backend, tensors, mask=None, upstream=None, **options):
    """The output, then the gradient of each input that has one."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    if mask is not None and mask.requires_grad:
        mask = mask.detach().requires_grad_()
        leaves.append(mask)
    output = backend(*leaves[:3], attn_mask=mask, **options)
    if upstream is None:
        # Values that every dtype holds exactly, so that all runs get the same upstream gradient.
        upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16().half()
    return [output.detach(), *torch.autograd.grad(output, leaves, upstream.to(output))]


def exact(tensors, mask=None, **options):
    if mask is not None and mask.is_floating_point():
        mask = mask.double()
    with sdpa_kernel(SDPBackend.MATH):
        return run(F.scaled_dot_product_attention, [tensor.double() for tensor in tensors], mask, **options)


def error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


def assert_all_close(actual, expected, tolerance):
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours.double(), theirs.double(), atol=tolerance, rtol=tolerance)


def holey_mask():
    """Dead queries 2 and 8 and dead keys 0, 5 and 10 in image 0; nothing alive in image 1."""
    mask = torch.rand(3, 1, 9, 11) < 0.7
    mask[..., 1] = True
    mask[0, :, [2, 8]] = False
    mask[0, :, :, [0, 5, 10]] = False
    mask[1] = False
    return mask


def assert_same_bits(actual, expected):
    assert all(torch.equal(ours, theirs) for ours, theirs in zip(actual, expected, strict=True))
