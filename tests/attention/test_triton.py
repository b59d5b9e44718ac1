"""The Triton kernels: their results, the machine code that they compile to, and their launches.

Triton reads TRITON_INTERPRET when it is imported, so each way of running it gets its own process.
"""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

triton = pytest.importorskip("triton")
from tests.attention.compile_kernels import AbsentGpu, call_of  # noqa: E402
from vitmask.attention.backends.masked_safe.triton import launch  # noqa: E402

HERE = Path(__file__).parent
CASES = HERE / "triton_cases.py"
SMALLEST_SHARED_MEMORY = 99 * 1024  # that of sm_86 and sm_89


def python(*arguments, **env):
    env = os.environ | {"PYTHONPATH": str(HERE.parents[1])} | env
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
def test_compiles_when_triton_takes_a_size_of_one_for_a_constant(tmp_path):
    assert len(compiled(["80:float16:1:1:causal", f"80:float16:1:1:{EVERY_OPTION}"], tmp_path)) == 8


def test_a_remembered_kernel_is_the_one_that_triton_would_choose(monkeypatch):
    launches = []

    class Compiled:
        """Stands for a kernel on a GPU, with the key under which Triton compiled it."""

        function = packed_metadata = None

        def __init__(self, kernel, key, *_):
            self.key = kernel.__name__, key

        def launch_metadata(self, *_):
            return None

        def run(self, *_):
            launches.append(("found", self.key))

        def __getitem__(self, grid):
            return lambda *_: launches.append(("remembered", self.key))

    def keys_of(call):
        launches.clear()
        output, stats = launch.forward(call)
        launch.backward(call, output, output, stats)
        return [key for _, key in launches]

    monkeypatch.setattr(triton.runtime.driver, "_active", AbsentGpu(90))
    monkeypatch.setattr(triton.JITFunction, "_do_compile", lambda *arguments: Compiled(*arguments))
    plain = call_of("float16", 16, 32)
    calls = [
        *(
            call_of("float16", 16, 32, option)
            for option in ("", "causal", "dropout", "padding", "window", "learned")
        ),
        call_of("float16", 16, 33),
        call_of("bfloat16", 16, 32),
        plain._replace(
            key=torch.empty(plain.key.untyped_storage().size())
            .half()
            .as_strided(plain.key.shape, plain.key.stride(), 1)
        ),
        plain._replace(value=plain.value.contiguous()[..., :8]),
    ]
    try:
        first = list(map(keys_of, calls))
        assert list(map(keys_of, calls)) == first
        assert {how for how, _ in launches} == {"remembered"}
        assert len(set(map(tuple, first))) == len(calls)
    finally:
        launch._launcher_for.cache_clear()
