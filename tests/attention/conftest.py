"""Fixtures that make `masked_safe` run one chosen kernel."""

import ctypes
from pathlib import Path

import pytest
import torch

from vitmask.attention import portable, selection, tiles
from vitmask.attention.cpu import build

EMULATED = ["-I", str(Path(__file__).with_name("emulated")), "-O1"]
OTHER_CPUS = {
    "4 lanes": ("fma", []),
    "16 lanes": ("fma", ["-D__AVX512F__", "-O1"]),
    "emulated avx512_bf16": ("avx512_bf16", EMULATED),
    "emulated amx": ("amx", EMULATED),
}
C_KERNELS = ["this cpu", *OTHER_CPUS]
PORTABLE_KERNELS = ["one tile", "many tiles", "bf16 products"]


@pytest.fixture(scope="session")
def other_cpus(tmp_path_factory):
    libraries = {}
    for name, (instructions, flags) in OTHER_CPUS.items():
        target = tmp_path_factory.mktemp("kernel") / "attention.so"
        build.compile_to(target, instructions, *flags)
        libraries[name] = ctypes.CDLL(str(target))
    return libraries


def use_c_kernel(name, request, monkeypatch):
    if name in OTHER_CPUS:
        library, own_library = request.getfixturevalue("other_cpus")[name], build.library
        dtypes = [torch.bfloat16] if "emulated" in name else [torch.float32, torch.bfloat16, torch.float16]
        monkeypatch.setattr(selection, "_candidates", lambda _, dtype: [name] if dtype in dtypes else [])
        monkeypatch.setattr(build, "library", lambda asked: library if asked == name else own_library(asked))
    return name


@pytest.fixture(params=C_KERNELS)
def c_kernel(request, monkeypatch):
    return use_c_kernel(request.param, request, monkeypatch)


@pytest.fixture(params=[*PORTABLE_KERNELS, *C_KERNELS])
def every_kernel(request, monkeypatch):
    if request.param in C_KERNELS:
        use_c_kernel(request.param, request, monkeypatch)
        return
    monkeypatch.setattr(selection, "_candidates", lambda device, dtype: [])
    monkeypatch.setattr(portable, "cpu_has_bf16", lambda: request.param == "bf16 products")
    monkeypatch.setattr(portable, "_MIN_SCORES_FOR_BF16", 0)
    if request.param == "many tiles":
        monkeypatch.setattr(tiles, "_CPU_SCORES_PER_THREAD", 1)
        monkeypatch.setattr(tiles, "_MIN_ROWS", 4)
