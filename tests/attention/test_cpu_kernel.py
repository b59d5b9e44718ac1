"""What is particular to the C kernel. test_masked_safe.py holds it to the guarantees."""

import platform
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.attention.harness import (
    C_KERNELS,
    assert_all_close,
    assert_same_bits,
    exact,
    in_c,
    on_kernels,
    qkv,
    run,
)
from vitmask import check_attention
from vitmask.attention import masked_safe
from vitmask.attention.backends.masked_safe.cpu.launch import compile_to


def test_weights_are_within_a_few_roundings_over_the_whole_range_of_scores():
    scores = torch.linspace(0, -80, 1000).view(1, 1, -1, 1)
    weights = masked_safe(torch.ones(1, 1, 1, 1), scores, torch.eye(1000)[None, None])
    torch.testing.assert_close(weights.double(), scores.double().mT.softmax(-1), rtol=4e-7, atol=0)


def on_four_threads(function, *arguments):
    threads = torch.get_num_threads()
    # OpenMP's workers end with the thread that started them. Left alive, they would hang tests that fork.
    with ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(4,)) as pool:
        future = pool.submit(function, *arguments)
    torch.set_num_threads(threads)
    return future.result()


@on_kernels(torch.bfloat16, kernels=C_KERNELS)
def test_bits_depend_on_neither_padding_nor_threads(dtype):
    query, key, value = qkv((2, 3), 70, 90, 16, dtype=dtype)
    live = torch.rand(90) < 0.6
    alone = run(in_c, [query, key[:, :, live], value[:, :, live]])
    output, grad_query, grad_key, grad_value = on_four_threads(run, in_c, [query, key, value], live)
    assert_same_bits([output, grad_query, grad_key[:, :, live], grad_value[:, :, live]], alone)


@pytest.mark.parametrize("shared", [(1, 1, 200), (1, 2, 200), (5, 1, 200), (1, 1, 1)])
def test_bits_of_a_gradient_that_heads_share_do_not_depend_on_threads(shared):
    tensors, bias = qkv((5, 2), 200, 90, 16), torch.randn(*shared, 90)
    bias[..., 70:140, :] = -torch.inf
    alone = run(in_c, tensors, bias.requires_grad_())
    assert_same_bits(on_four_threads(run, in_c, tensors, bias), alone)


def test_keys_outside_a_blocks_window_take_no_part_in_its_products():
    tensors, window = qkv((1, 1), 256, 256), torch.ones(256, 256, dtype=torch.bool).tril(5).triu(-5)
    window[:, 0] = window[:, -1] = True
    clean = masked_safe(*tensors, window)
    tensors[2][:, :, 150] = torch.nan  # a product with a weight of 0 would still be NaN
    assert torch.equal(masked_safe(*tensors, window)[:, :, :64], clean[:, :, :64])


def test_the_gradient_of_a_sum_has_no_strides():
    tensors = qkv()
    ones = torch.ones(()).expand(2, 3, 9, 8)
    assert_all_close(run(in_c, tensors, upstream=ones), exact(tensors, upstream=ones), 1e-5)


@pytest.mark.slow
@on_kernels(torch.bfloat16, kernels=C_KERNELS)
def test_check_finds_nothing(dtype):
    report = check_attention(masked_safe, device="cpu")
    assert report.strict, report


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 instructions")
@pytest.mark.parametrize(
    ("instructions", "opcode"),
    [("amx", "tdpbf16ps"), pytest.param("avx512_bf16", "vdpbf16ps", marks=pytest.mark.slow)],
)
def test_the_real_instructions_compile(instructions, opcode, tmp_path):
    compile_to(tmp_path / "kernel.s", instructions, "-march=sapphirerapids", "-S")
    assert opcode in (tmp_path / "kernel.s").read_text()


@on_kernels(torch.float32, torch.bfloat16, kernels=C_KERNELS)
@pytest.mark.parametrize("tokens", [65, 80, 81])
def test_a_last_block_of_any_size_in_heads_that_are_taken_several_at_a_time(dtype, tokens):
    tensors = qkv((6, 3), tokens, 65, 32, dtype=dtype)
    assert_all_close(run(in_c, tensors), exact(tensors), 2e-2 if dtype == torch.bfloat16 else 5e-6)
