"""Fixtures that make `masked_safe` run one chosen kernel."""

import pytest

from tests.attention.harness import in_c, qkv
from tests.attention.kernels import C_KERNELS, OTHER_CPUS, PORTABLE_KERNELS, dtypes_of
from vitmask.attention.backends.masked_safe import dispatch, tiles
from vitmask.attention.backends.masked_safe.cpu import build


@pytest.fixture(scope="session")
def other_cpus(tmp_path_factory):
    libraries = {}
    for name, (instructions, flags) in OTHER_CPUS.items():
        target = tmp_path_factory.mktemp("kernel") / "attention.so"
        build.compile_to(target, instructions, *flags)
        libraries[name] = build.load(target)
    return libraries


def use_c_kernel(name, request, monkeypatch):
    if name in OTHER_CPUS:
        library, own_library = request.getfixturevalue("other_cpus")[name], build.library
        dtypes = dtypes_of(name)
        monkeypatch.setattr(
            dispatch, "_candidates", lambda _, dtype: ([name] if dtype in dtypes else [], None)
        )
        monkeypatch.setattr(build, "library", lambda asked: library if asked == name else own_library(asked))
    return name


@pytest.fixture(params=C_KERNELS)
def c_kernel(request, monkeypatch):
    return use_c_kernel(request.param, request, monkeypatch)


def use_portable_kernel(name, monkeypatch):
    monkeypatch.setattr(dispatch, "_candidates", lambda device, dtype: ([], None))
    if name == "many tiles":
        monkeypatch.setattr(tiles, "_CPU_SCORES_PER_THREAD", 1)
        monkeypatch.setattr(tiles, "_MIN_ROWS", 4)


@pytest.fixture(params=PORTABLE_KERNELS)
def portable_kernel(request, monkeypatch):
    use_portable_kernel(request.param, monkeypatch)


@pytest.fixture
def kernel_and_dtype(request, monkeypatch):
    """Chooses the kernel, and gives the dtype. `on_kernels` lists the pairs."""
    name, dtype = request.param
    if name in PORTABLE_KERNELS:
        use_portable_kernel(name, monkeypatch)
    else:
        use_c_kernel(name, request, monkeypatch)
        in_c(*(tensor.requires_grad_() for tensor in qkv(dtype=dtype)))  # which fails if it is not reached
    return dtype
