"""Compile the C kernel. That takes a second or two, so no file is kept for another process or machine."""

import ctypes
import functools
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

import torch

from vitmask.attention._compat import cpu_has_avx512_bf16, enable_amx

SOURCE = Path(__file__).with_name("attention.c")
# No -ffast-math: the kernel relies on infinities and NaN.
_FLAGS = ["-O3", "-fopenmp", "-ffp-contract=fast", "-fno-strict-aliasing", "-shared", "-fPIC"]
_WIDE_LOOPS = ["-mprefer-vector-width=512"] if platform.machine() == "x86_64" else []


class BuildError(RuntimeError):
    pass


def product_instructions(dtype: torch.dtype) -> list[str]:
    """The ways in which this CPU can multiply matrices of that dtype, fastest first."""
    found = []
    if dtype == torch.bfloat16 and enable_amx():
        found.append("amx")
    if dtype == torch.bfloat16 and cpu_has_avx512_bf16():
        found.append("avx512_bf16")
    return [*found, "fma"]


@functools.cache
def library(instructions: str) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(prefix="vitmask-") as folder:
        target = Path(folder) / f"{instructions}.so"
        compile_to(target, instructions, "-march=native", *_WIDE_LOOPS)
        return load(target)


def load(path: Path) -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(path))
    loaded.memory_floats.restype = ctypes.c_int64
    return loaded


def compile_to(target: Path, instructions: str, *flags: str) -> None:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    define = f"-DPRODUCTS_{instructions.upper()}"
    command = [*compiler, *_FLAGS, *flags, define, str(SOURCE), "-o", str(target)]
    try:
        subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
    except (OSError, subprocess.CalledProcessError) as error:
        lines = (getattr(error, "stderr", None) or str(error)).splitlines()
        cause = next((line for line in lines if "error" in line), lines[0])
        raise BuildError(
            f"{cause}. It needs GCC 11 or newer, or Clang with OpenMP, as `cc` or in CC"
        ) from None
