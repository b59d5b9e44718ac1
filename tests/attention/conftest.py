"""The fixtures that make `masked_safe` run one chosen kernel."""

import pytest

from tests.attention.harness import OTHER_CPUS, PORTABLE_KERNELS, kernel_of, qkv, reaches
from vitmask.attention.backends.masked_safe import dispatch, portable
from vitmask.attention.backends.masked_safe.cpu.launch import CpuKernel


@pytest.fixture(autouse=True)
def _no_kernel_is_remembered():
    """Tests patch the choice of a kernel."""
    dispatch.known_calls.clear()
    yield
    dispatch.known_calls.clear()


@pytest.fixture
def dtype(request, monkeypatch):
    """Chooses the kernel of a pair from `on_kernels`, and gives its dtype."""
    name, dtype = request.param
    if name == "many tiles":
        monkeypatch.setattr(portable, "_CPU_SCORES_PER_THREAD", 1)
        monkeypatch.setattr(portable, "_MIN_ROWS", 4)
    if name != "this cpu":
        kernels = [CpuKernel(*OTHER_CPUS[name])] if name in OTHER_CPUS else []
        monkeypatch.setattr(
            dispatch, "_fast_kernels", lambda _, asked: (kernels if reaches(name, asked) else [], None)
        )
        monkeypatch.setattr(dispatch, "self_test", lambda kernel, case: None)  # the test itself is one
    assert (kernel_of(qkv(dtype=dtype)) == "portable") == (name in PORTABLE_KERNELS)
    return dtype
