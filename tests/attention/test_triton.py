"""The Triton kernels: their results, the machine code that they compile to, and their launches.

Triton reads TRITON_INTERPRET when it is imported, so each way of running it gets its own process.
"""

import itertools
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

triton = pytest.importorskip("triton")
from benchmarks.host import IdleKernel, idle_gpu  # noqa: E402

from tests.attention.compile_kernels import call_of  # noqa: E402
from vitmask.attention import masked_safe  # noqa: E402
from vitmask.attention.backends.masked_safe.triton import launch  # noqa: E402
from vitmask.attention.backends.masked_safe.triton._compat import starter  # noqa: E402

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
CASES = HERE / "triton_cases.py"
SMALLEST_SHARED_MEMORY = 99 * 1024  # that of sm_86, sm_89 and sm_120


def python(*arguments, **env):
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "scripts")])} | env
    result = subprocess.run([sys.executable, *map(str, arguments)], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-3000:]
    return result.stdout


@pytest.mark.parametrize("cases", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_against_float64(cases):
    assert " passed" in python("-m", "pytest", "-q", "-m", cases, CASES, TRITON_INTERPRET="1")


@pytest.mark.gpu
def test_against_float64_on_a_gpu():
    """Side by side, since each case compiles kernels of its own."""

    def run(name):
        return python("-m", "pytest", "-q", "-m", "", f"{CASES}::{name}", TRITON_INTERPRET="0")

    with ThreadPoolExecutor(6) as pool:
        assert all(
            " passed" in out for out in pool.map(run, re.findall(r"def (test_\w+)", CASES.read_text()))
        )


EVERY_OPTION = "learned:causal:dropout"
VARIANTS = {  # dtype:width:tokens:options
    "bf16": [
        f"bfloat16:64:197{options}"
        for options in (
            "",
            ":padding",
            ":float-padding",
            ":window",
            ":float-mask",
            ":learned",
            ":causal:dropout",
        )
    ],
    "widths": [
        "bfloat16:32:65:learned-keys",
        "bfloat16:48:49:query-mask",
        "bfloat16:72:256",
        "bfloat16:128:1024:window",
    ],
    "fp16": ["float16:64:197", f"float16:64:197:{EVERY_OPTION}", f"float16:128:197:{EVERY_OPTION}"],
    "float32": ["float32:64:197", f"float32:64:197:{EVERY_OPTION}", f"float32:128:197:{EVERY_OPTION}"],
}


def compiled(variants, cache):
    output = python(HERE / "compile_kernels.py", *variants, TRITON_CACHE_DIR=str(cache))
    return list(map(json.loads, output.splitlines()))


@pytest.mark.parametrize(
    "variants",
    [
        pytest.param(["80:bfloat16:72:197", "90:bfloat16:64:197:learned:dropout"], id="quick"),
        *(
            pytest.param(
                [f"{sm}:{variant}" for variant in variants], marks=pytest.mark.slow, id=f"{sm}-{name}"
            )
            for sm in (80, 90)
            for name, variants in VARIANTS.items()
        ),
    ],
)
def test_compiles_to_good_code_without_a_gpu(variants, tmp_path):
    kernels = compiled(variants, tmp_path)
    assert [kernel["variant"] for kernel in kernels if kernel["kernel"] == "key_gradient_kernel"] == variants
    for kernel in kernels:
        architecture, dtype, width, *_ = kernel["variant"].split(":")
        assert not kernel["spilled_bytes"], kernel
        assert not kernel["ptxas_notes"], kernel  # such as C7514, that it serialises the matrix products
        assert not kernel["atomics"], kernel  # they would not repeat their bits
        assert not kernel["slow_exponentials"], kernel
        assert kernel["shared_bytes"] <= SMALLEST_SHARED_MEMORY, kernel
        if kernel["kernel"] == "survey_kernel":
            continue
        takes_wgmma = architecture == "90" and dtype != "float32" and int(width) <= 64
        assert kernel["wgmma"] if takes_wgmma else kernel["mma"] + kernel["wgmma"], kernel
        assert kernel["tf32"] == (dtype == "float32"), kernel
        # float32 tiles that serve two products are loaded ahead into registers.
        in_registers = dtype == "float32" and kernel["kernel"] == "key_gradient_kernel"
        assert kernel["copies_ahead"] or in_registers, kernel
        assert not kernel["narrow_accesses"], kernel


@pytest.mark.slow
@pytest.mark.parametrize("sm", [86, 120])
def test_fits_the_shared_memory_of_rtx_cards(sm, tmp_path):
    """With no mask, the most is loaded ahead."""
    variants = [f"{sm}:{dtype}:{width}:197" for dtype in ("bfloat16", "float32") for width in (64, 128)]
    kernels = compiled(variants, tmp_path)
    assert len(kernels) == 12
    assert [kernel for kernel in kernels if kernel["shared_bytes"] > SMALLEST_SHARED_MEMORY] == []


@pytest.mark.slow
def test_compiles_for_amd(tmp_path):
    kernels = compiled(["gfx942:bfloat16:64:197:padding", "gfx942:float32:64:197"], tmp_path)
    assert [kernel["kernel"] for kernel in kernels].count("key_gradient_kernel") == 2
    assert all(kernel["shared_bytes"] <= 64 * 1024 for kernel in kernels)


@pytest.mark.slow
def test_compiles_when_triton_takes_a_size_of_one_for_a_constant(tmp_path):
    assert len(compiled(["80:float16:1:1:causal", f"80:float16:1:1:{EVERY_OPTION}"], tmp_path)) == 8


class Noting(IdleKernel):
    """Notes each launch: the key under which Triton compiled the kernel, and all that the driver gets."""

    launches = []  # noqa: RUF012

    def __init__(self, kernel, key, *_):
        self.function, self.packed_metadata = (kernel.__name__, key), "metadata"

    def run(self, *arguments):
        self.launches.append(described((*arguments[:6], *arguments[9:])))  # but for the profiler's three


def described(item):
    if isinstance(item, torch.Tensor):
        return item.dtype, item.shape, item.stride()
    return tuple(map(described, item)) if isinstance(item, tuple) else item


def test_a_remembered_launch_is_the_one_that_triton_would_make():
    def launches_of(call):
        Noting.launches.clear()
        output, stats = launch.forward(call)
        launch.backward(call, output, output, stats)
        return [*Noting.launches]

    def by_triton(call):
        with idle_gpu(Noting):
            return launches_of(call)

    plain, options = call_of("float16", 16, 32), ("", "causal", "dropout", "padding", "window", "learned")
    calls = [
        *(call_of("float16", 16, 32, option) for option in options),
        call_of("float16", 16, 33),
        call_of("bfloat16", 16, 32),
        plain._replace(scale=0.3),
        plain._replace(key=torch.empty(9999).half().as_strided(plain.key.shape, plain.key.stride(), 1)),
        plain._replace(value=plain.value.contiguous()),
        plain._replace(value=plain.value.contiguous()[..., :8]),
    ]
    expected = list(map(by_triton, calls))
    assert all(first != second for first, second in itertools.combinations(expected, 2))
    with idle_gpu(Noting):
        assert list(map(launches_of, calls)) == expected
        with mock.patch.object(triton.JITFunction, "run", side_effect=AssertionError):
            assert list(map(launches_of, calls)) == expected


def test_starter_gives_the_driver_what_triton_does():
    with idle_gpu(), mock.patch.object(IdleKernel, "run") as run:
        IdleKernel()[2, 3, 4]("first", "second")
        starter(IdleKernel(), (2, 3, 4), "second")("first")
    theirs, ours = (call.args for call in run.call_args_list)
    assert ours == (*theirs[:6], None, None, None, *theirs[9:])


def test_a_call_like_an_earlier_one_runs_few_functions():
    """`benchmark.py host` times it."""
    leaves, calls = [torch.randn(1, 2, 4, 16, requires_grad=True) for _ in range(3)], []
    with idle_gpu():
        for profile in (None, lambda frame, event, _: event == "call" and calls.append(frame.f_code)):
            sys.setprofile(profile)
            try:
                masked_safe(*leaves).backward(leaves[0])
            finally:
                sys.setprofile(None)
    assert 0 < len([code for code in calls if str(ROOT / "vitmask") in code.co_filename]) <= 24
