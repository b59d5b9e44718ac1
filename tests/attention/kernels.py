"""The kernels of `masked_safe` that run on a CPU, and the dtypes that each takes."""

from pathlib import Path

import pytest
import torch

EMULATED = ["-I", str(Path(__file__).with_name("emulated")), "-O1"]
OTHER_CPUS = {
    "4 lanes": ("fma", []),
    "16 lanes": ("fma", ["-D__AVX512F__", "-O1"]),
    "emulated avx512_bf16": ("avx512_bf16", EMULATED),
    "emulated amx": ("amx", EMULATED),
}
C_KERNELS = ["this cpu", *OTHER_CPUS]
PORTABLE_KERNELS = ["one tile", "many tiles"]
DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


def dtypes_of(kernel):
    if kernel in PORTABLE_KERNELS:
        return DTYPES
    return [torch.bfloat16] if "emulated" in kernel else DTYPES[1:]


def on_kernels(*dtypes):
    """Run a test on every kernel, in those of the dtypes that really reach it."""
    pairs = [(k, dtype) for k in (*PORTABLE_KERNELS, *C_KERNELS) for dtype in dtypes if dtype in dtypes_of(k)]
    return pytest.mark.parametrize(
        "kernel_and_dtype", pairs, indirect=True, ids=lambda pair: f"{pair[0]}-{pair[1]}"
    )
