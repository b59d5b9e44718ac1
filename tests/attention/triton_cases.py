"""The Triton kernels against float64. test_triton.py runs these on a GPU, or in Triton's interpreter."""

import os

import pytest
import torch
import torch.nn.functional as F

from tests.attention.harness import assert_all_close, assert_same_bits, error, exact, holey_mask, qkv, run
from vitmask.attention import masked_safe
from vitmask.attention.backends.masked_safe import dispatch
from vitmask.attention.backends.masked_safe.triton import launch
from vitmask.attention.call import Call
from vitmask.attention.inspection import kernel_behind

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
DTYPES = [torch.float32, torch.float16] + ([] if INTERPRETED else [torch.bfloat16])


def kernel_of(*tensors, **options):
    leaves = [tensor.to(DEVICE).requires_grad_() for tensor in tensors]
    return kernel_behind(masked_safe(*leaves, **options), Call(*leaves))


def on_device(backend, tensors, mask=None, upstream=None, **options):
    mask = None if mask is None else mask.to(DEVICE)
    return [
        result.cpu() for result in run(backend, [t.to(DEVICE) for t in tensors], mask, upstream, **options)
    ]


def triton(tensors, mask=None, upstream=None, **options):
    def checked(*inputs, **options):
        output = masked_safe(*inputs, **options)
        assert kernel_behind(output, Call(*inputs)) == "triton"
        return output

    return on_device(checked, tensors, mask, upstream, **options)


@pytest.mark.parametrize(
    "mask_shape",
    [
        None,
        (2, 1, 1, 70),
        (2, 2, 67, 70),
        *(pytest.param(s, marks=pytest.mark.slow) for s in [(67, 70), (2, 1, 67, 1), ()]),
    ],
)
@pytest.mark.parametrize(
    ("width", "value_width", "scale"), [pytest.param(8, 8, None, marks=pytest.mark.slow), (24, 72, 0.3)]
)
def test_masks_widths_and_scales(mask_shape, width, value_width, scale):
    tensors = qkv((2, 2), 67, 70, width, value_width)
    mask = None if mask_shape is None else torch.rand(mask_shape) < 0.6
    whole = None if mask is None else mask.expand(2, 2, 67, 70)
    assert_all_close(triton(tensors, mask, scale=scale), exact(tensors, whole, scale=scale), 1e-5)


@pytest.mark.parametrize("length", [1, pytest.param(64, marks=pytest.mark.slow), 129])
def test_strided_views_as_timm_passes(length):
    tensors = torch.randn(1, length, 3, 2, 8).permute(2, 0, 3, 1, 4).unbind()
    assert_all_close(triton(tensors), exact(tensors), 1e-5)


@pytest.mark.parametrize("full", [False, True])
def test_rows_whose_first_tiles_are_all_blocked(full):
    tensors, mask = qkv((1, 1), 130, 130), torch.arange(130) >= 100
    mask = mask & torch.ones(130, 130, dtype=torch.bool).triu() if full else mask[None]
    assert_all_close(triton(tensors, mask), exact(tensors, mask), 1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("spread", [pytest.param(1, marks=pytest.mark.slow), 16])
@pytest.mark.parametrize("padded", [pytest.param(False, marks=pytest.mark.slow), True])
def test_error_is_at_most_twice_the_fused_kernels(dtype, spread, padded):
    tensors = qkv((1, 2), 197, 197, 64, dtype=dtype, spread=spread)
    mask = (torch.arange(197) < 150).view(1, 1, 1, -1) if padded else None
    ours, fused = triton(tensors, mask), on_device(F.scaled_dot_product_attention, tensors, mask)
    for mine, theirs, truth in zip(ours, fused, exact(tensors, mask), strict=True):
        assert error(mine, truth) <= 2 * error(theirs, truth)


@pytest.mark.parametrize(
    "dtype", [DTYPES[0], *(pytest.param(dtype, marks=pytest.mark.slow) for dtype in DTYPES[1:])]
)
@pytest.mark.parametrize("junk", [torch.nan, pytest.param(torch.inf, marks=pytest.mark.slow)])
@pytest.mark.parametrize("full", [False, True])
def test_dead_positions_are_exactly_zero_and_what_they_hold_changes_nothing(dtype, junk, full):
    (query, key, value), mask = qkv((3, 2), dtype=dtype), holey_mask()
    mask = mask if full else mask[:, :, :1]
    upstream = torch.randn_like(query)
    clean = triton((query, key, value), mask, upstream)
    dead_queries, dead_keys = ~mask.any(-1)[..., None], ~mask.any(-2)[..., None]
    for result, dead in zip(clean, (dead_queries, dead_queries, dead_keys, dead_keys), strict=True):
        assert not result.masked_select(dead).any()
    dirty = [query.masked_fill(dead_queries, junk), *(t.masked_fill(dead_keys, junk) for t in (key, value))]
    assert_same_bits(triton(dirty, mask, upstream.masked_fill(dead_queries, junk)), clean)


@pytest.mark.parametrize("which", range(3))
def test_a_nan_that_is_attended_to_shows(which):
    tensors = qkv((3, 2))
    tensors[which][0, 0, 1, 1] = torch.nan
    output, grad_query, *_ = triton(tensors, holey_mask())
    assert output[0, 0, 1].isnan().any()
    assert grad_query[0, 0, 1].isnan().any()
    assert not output[0, :, 2].any()
    assert output[2].isfinite().all()


def test_the_mask_may_change_before_backward():
    def then_overwrite(*args, attn_mask):
        output = masked_safe(*args, attn_mask)
        attn_mask.zero_()
        return output

    tensors, mask = qkv((3, 2)), holey_mask()
    assert_same_bits(on_device(then_overwrite, tensors, mask.clone()), triton(tensors, mask))


@pytest.mark.parametrize("dtype", DTYPES)
def test_scores_that_fit_float32_give_finite_results(dtype):
    query, _, value = qkv((1, 1), 9, 9, 64, dtype=dtype)
    huge = query.sign() * (6e4 if dtype == torch.float16 else 3e18)
    assert triton([huge, huge, value])[0].isfinite().all()
    forty = torch.full((1, 1, 4, 64), 40.0, dtype=dtype)
    assert all(result.isfinite().all() for result in triton([forty] * 3))


def test_a_score_gradient_may_be_beyond_float16():
    query, key, value = qkv((1, 1), 4, 2, 64, dtype=torch.float16)
    tensors, upstream = [query / 100, key / 100, value * 300], torch.randn_like(query) * 300
    for ours, truth in zip(triton(tensors, None, upstream), exact(tensors, upstream=upstream), strict=True):
        assert error(ours, truth) < 2e-3


@pytest.mark.slow
def test_it_compiles_whole():
    tensors, mask = qkv((3, 2)), holey_mask()
    compiled = torch.compile(masked_safe, backend="aot_eager" if INTERPRETED else "inductor", fullgraph=True)
    assert_same_bits(on_device(compiled, tensors, mask), triton(tensors, mask))


def test_other_calls_take_the_portable_kernel():
    assert kernel_of(*qkv(), is_causal=True) == "portable"
    assert kernel_of(*qkv(), dropout_p=0.1) == "portable"
    assert kernel_of(*qkv(), attn_mask=torch.zeros(9, 11, device=DEVICE)) == "portable"
    assert kernel_of(*qkv(dtype=torch.float64)) == "portable"
    assert kernel_of(*qkv(width=160)) == "portable"


def test_a_kernel_that_fails_its_trial_is_replaced_loudly(monkeypatch, caplog):
    backward = launch.TritonKernel.backward
    monkeypatch.setattr(launch.TritonKernel, "backward", lambda *args: [1.01 * g for g in backward(*args)])
    dispatch._passes_trial.cache_clear()
    tensors = qkv()
    assert kernel_of(*tensors) == "portable"
    assert "differs from the portable one" in caplog.text
    assert_all_close(on_device(masked_safe, tensors), exact(tensors), 1e-5)
    dispatch._passes_trial.cache_clear()
