"""What is particular to the C kernel. test_masked_safe.py holds it to the guarantees."""

import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.attention.harness import assert_all_close, assert_same_bits, exact, in_c, qkv, run
from vitmask import check_attention
from vitmask.attention import masked_safe
from vitmask.attention.backends.masked_safe.cpu import build


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)
@given(
    queries=st.sampled_from([1, 5, 64, 65, 150]),
    keys=st.sampled_from([1, 7, 32, 129, 300]),
    widths=st.tuples(st.sampled_from([1, 16, 40, 136]), st.sampled_from([3, 64, 160])),
    masking=st.sampled_from(["none", "keys", "queries", "both", "full", "float"]),
    scale=st.sampled_from([None, -0.1, 0.0]),
    strided=st.booleans(),
)
def test_agrees_with_float64(c_kernel, queries, keys, widths, masking, scale, strided):
    torch.manual_seed(queries + keys)
    dtype, tolerance = (torch.bfloat16, 2e-2) if "emulated" in c_kernel else (torch.float32, 5e-6)
    tensors = qkv((2, 2), queries, keys, *widths, dtype=dtype)
    tensors[2] /= widths[1] ** 0.5
    if strided:
        tensors = [tensor.transpose(1, 2).contiguous().transpose(1, 2) for tensor in tensors]
    rows, columns, full = (
        torch.rand(shape) < 0.7 for shape in [(2, 1, queries, 1), (2, 1, 1, keys), (2, queries, keys)]
    )
    bias = torch.randn(full.shape).masked_fill(~(full & columns), -torch.inf).mT.contiguous().mT
    mask = {"keys": columns, "queries": rows, "both": rows & columns, "full": full, "float": bias}.get(
        masking
    )
    expected = exact(tensors, None if mask is None else mask.expand(2, 2, queries, keys), scale=scale)
    for ours, truth in zip(run(in_c, tensors, mask, scale=scale), expected, strict=True):
        assert (ours - truth).abs().max() <= tolerance * max(1, truth.abs().max())


def test_weights_are_within_a_few_roundings_over_the_whole_range_of_scores():
    scores = torch.linspace(0, -80, 1000).view(1, 1, -1, 1)
    weights = masked_safe(torch.ones(1, 1, 1, 1), scores, torch.eye(1000)[None, None])
    torch.testing.assert_close(weights.double(), scores.double().mT.softmax(-1), rtol=4e-7, atol=0)


def test_bits_depend_on_neither_padding_nor_threads(c_kernel):
    query, key, value = qkv((2, 3), 70, 90, 16, dtype=torch.bfloat16)
    live = torch.rand(90) < 0.6
    alone = run(in_c, [query, key[:, :, live], value[:, :, live]])
    threads = torch.get_num_threads()
    # OpenMP's workers end with the thread that started them. Left alive, they would hang tests that fork.
    with ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(4,)) as pool:
        padded = pool.submit(run, in_c, [query, key, value], live)
    torch.set_num_threads(threads)
    output, grad_query, grad_key, grad_value = padded.result()
    assert_same_bits([output, grad_query, grad_key[:, :, live], grad_value[:, :, live]], alone)


def test_the_gradient_of_a_sum_has_no_strides():
    tensors = qkv()
    ones = torch.ones(()).expand(2, 3, 9, 8)
    assert_all_close(run(in_c, tensors, upstream=ones), exact(tensors, upstream=ones), 1e-5)


@pytest.mark.slow
def test_check_finds_nothing(c_kernel):
    report = check_attention(masked_safe, device="cpu")
    assert report.strict, report


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 instructions")
@pytest.mark.parametrize(("instructions", "opcode"), [("amx", "tdpbf16ps"), ("avx512_bf16", "vdpbf16ps")])
def test_the_real_instructions_compile(instructions, opcode, tmp_path):
    build.compile_to(tmp_path / "kernel.s", instructions, "-march=sapphirerapids", "-S")
    assert opcode in (tmp_path / "kernel.s").read_text()


def test_without_a_compiler_the_portable_kernel_runs_and_says_so():
    program = (
        "import torch; from vitmask.attention import masked_safe\n"
        "x = torch.randn(1, 1, 4, 4, requires_grad=True)\n"
        "for _ in range(2): print(masked_safe(x, x, x).grad_fn.kernel)"
    )
    env = os.environ | {"CC": "no-such-compiler"}
    result = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert result.stdout.split() == ["portable", "portable"]
    assert result.stderr.count("no-such-compiler") == 1
