"""Triton reads TRITON_INTERPRET when it is imported, so each way of running it gets its own process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from vitmask import check_attention
from vitmask.attention import masked_safe

pytest.importorskip("triton")
HERE = Path(__file__).parent
SMALLEST_SHARED_MEMORY = 99 * 1024  # that of sm_86 and sm_89


def python(*arguments, **env):
    env = os.environ | {"PYTHONPATH": str(HERE.parents[1])} | env
    result = subprocess.run([sys.executable, *map(str, arguments)], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-3000:]
    return result.stdout


@pytest.mark.parametrize(
    ("interpret", "cases"),
    [
        ("1", "not slow"),
        pytest.param("1", "slow", marks=pytest.mark.slow),
        pytest.param("0", "", marks=pytest.mark.gpu),
    ],
)
def test_against_float64(interpret, cases):
    arguments = ["-m", "pytest", "-q", "-m", cases, HERE / "triton_cases.py"]
    assert " passed" in python(*arguments, TRITON_INTERPRET=interpret)


@pytest.mark.parametrize("architecture", [pytest.param(80, marks=pytest.mark.slow), 90])
@pytest.mark.parametrize(
    "variants",  # dtype:width:rows of the mask
    [
        ["bfloat16:64:0", "bfloat16:64:1", "bfloat16:64:197"],
        pytest.param(
            [
                f"{dtype}:{shape}"
                for dtype in ("bfloat16", "float16", "float32")
                for shape in ("16:1", "128:0", "72:197")
            ],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_compiles_without_a_gpu(architecture, variants, tmp_path):
    output = python(HERE / "compile_kernels.py", architecture, *variants, TRITON_CACHE_DIR=str(tmp_path))
    shared = list(map(int, output.split()))
    assert len(shared) == 3 * len(variants)
    assert max(shared) <= SMALLEST_SHARED_MEMORY


@pytest.mark.gpu
def test_check_finds_nothing_on_a_gpu():
    report = check_attention(masked_safe, device="cuda")
    assert report.strict, report
