"""The Triton kernels against float64. test_triton.py runs these on a GPU, or in Triton's interpreter."""

import os
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from tests.attention.harness import assert_all_close, assert_same_bits, error, exact, holey_mask, qkv, run
from tests.attention.test_masked_safe_differential import check_call, formula, random_call, spelled_out
from vitmask.attention import masked_safe
from vitmask.attention.backends.masked_safe import dispatch
from vitmask.attention.backends.masked_safe.triton import launch
from vitmask.attention.backends.masked_safe.triton.tiling import Tiles, overrides
from vitmask.errors import AttentionError

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
DTYPES = [torch.float32, torch.float16] + ([] if INTERPRETED else [torch.bfloat16])
SELF_TEST = dispatch.self_test
slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about NaN


def tiles_of(own, step):
    """The interpreter takes as long for a large tile as for a small one. A GPU keeps the usual sizes."""
    sizes = dict.fromkeys(
        ("forward", "query_gradient", "key_gradient", "bias_gradient"), Tiles(own, step, 4, 3)
    )
    return mock.patch.dict(overrides, sizes if INTERPRETED else {})


def full_of_junk(allocate):
    def filled(*arguments, **options):
        tensor = allocate(*arguments, **options)
        return tensor.fill_(torch.nan if tensor.is_floating_point() else -1)

    return filled


@pytest.fixture(autouse=True)
def _no_self_tests_and_no_unwritten_memory(monkeypatch):
    monkeypatch.setattr(dispatch, "self_test", lambda *arguments: None)
    monkeypatch.setattr(dispatch, "_self_tests", {})
    for name in ("new_empty", "new_empty_strided") if INTERPRETED else ():
        monkeypatch.setattr(torch.Tensor, name, full_of_junk(getattr(torch.Tensor, name)))
    with tiles_of(64, 32):
        yield


def kernel_of(*tensors, **options):
    leaves = [tensor.to(DEVICE).requires_grad_() for tensor in tensors]
    return masked_safe(*leaves, **options).grad_fn.kernel


def on_device(backend, tensors, mask=None, upstream=None, **options):
    mask = None if mask is None else mask.to(DEVICE)
    torch.manual_seed(0)
    return [
        result.cpu() for result in run(backend, [t.to(DEVICE) for t in tensors], mask, upstream, **options)
    ]


def triton(tensors, mask=None, upstream=None, **options):
    def checked(*inputs, **options):
        output = masked_safe(*inputs, **options)
        assert output.grad_fn.kernel == "triton"
        return output

    return on_device(checked, tensors, mask, upstream, **options)


def in_float64(tensors, mask=None, is_causal=False, dropout_p=0.0, scale=0.3):
    allowed = spelled_out(mask, *tensors[:2], is_causal).to(DEVICE)
    mask = mask.double() if mask is not None and mask.is_floating_point() else mask
    wide = [tensor.double() for tensor in tensors]
    return on_device(formula, wide, mask, allowed=allowed, dropout_p=dropout_p, scale=scale)


def bias(*shape, blocked=-torch.inf):
    return torch.randn(shape).masked_fill(torch.rand(shape) < 0.3, blocked).requires_grad_()


OPTIONS = {  # for a batch of 2 with 67 queries and 40 keys
    "plain": dict,
    "causal dropout": lambda: {"is_causal": True, "dropout_p": 0.3, "scale": -0.2},
    "boolean": lambda: {"mask": torch.rand(67, 40) < 0.1},
    "learned": lambda: {"mask": bias(67, 40, blocked=torch.finfo().min), "dropout_p": 0.3},
    "learned for keys, causal": lambda: {"mask": bias(2, 1, 1, 40), "is_causal": True},
}
RARE_OPTIONS = {
    "learned for queries": lambda: {"mask": bias(67, 1)},
    "learned for each image": lambda: {"mask": bias(2, 1, 67, 40), "scale": 0.0},
    "scalar": lambda: {"mask": torch.tensor(True)},
    "all dropped": lambda: {"dropout_p": 1.0},
}


@pytest.mark.parametrize("name", [*OPTIONS, *(pytest.param(name, marks=slow) for name in RARE_OPTIONS)])
def test_every_option(name):
    tensors, options = qkv((2, 1), 67, 40, 24, 72), {"scale": 0.3} | (OPTIONS | RARE_OPTIONS)[name]()
    if options.get("dropout_p") == 1:
        assert not any(result.any() for result in triton(tensors, **options))
    else:
        assert_all_close(triton(tensors, **options), in_float64(tensors, **options), 1e-5)


@slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_random_calls(dtype):
    """Each variant is compiled anew, so a GPU gets only a few."""

    def suits(query, key, value):  # with one key, gradients are zero, and fused kernels give only noise
        return max(key.shape[3], value.shape[3]) <= 128 and key.shape[2] > 1

    first = 1000 * DTYPES.index(dtype)
    with torch.device(DEVICE):
        seeds = [seed for seed in range(first, first + 70) if suits(*random_call(seed, dtype)[0])]
        for seed in seeds if INTERPRETED else seeds[:3]:
            check_call(seed, dtype)


@pytest.mark.parametrize("length", [1, pytest.param(64, marks=slow), pytest.param(129, marks=slow)])
def test_strided_views_as_timm_passes(length):
    tensors = torch.randn(1, length, 3, 2, 8).permute(2, 0, 3, 1, 4).unbind()
    assert_all_close(triton(tensors), exact(tensors), 1e-5)


def test_a_block_visits_only_the_tiles_that_it_sees():
    """In a tile that is computed, a blocked NaN would meet a weight of zero, and show."""
    tensors, upstream = qkv((1, 1), 192, 192), torch.randn(1, 1, 192, 8)
    middle = torch.arange(192) // 64 == 1
    mask, clean = middle[:, None] == middle, [tensor.clone() for tensor in tensors]
    for tensor in (*tensors, dirty := upstream.clone()):
        tensor[:, :, middle] = torch.nan
    with tiles_of(64, 64):
        results = triton(tensors, mask, dirty)
    truths = exact(clean, mask, upstream=upstream)
    assert_all_close(*([result[:, :, ~middle] for result in each] for each in (results, truths)), 1e-5)


@slow
@pytest.mark.parametrize("transposed", [False, True])
def test_a_segment_of_a_long_sequence_holds_several_tiles(transposed):
    mask = torch.zeros(5, 2040, dtype=torch.bool)
    mask[:, [70, 127, 900, 1990, 2039]] = torch.rand(5, 5) < 0.8
    mask = mask.mT if transposed else mask
    tensors = qkv((1, 1), *mask.shape)
    assert_all_close(triton(tensors, mask, scale=0.3), in_float64(tensors, mask), 1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("spread", [pytest.param(1, marks=slow), 16])
@pytest.mark.parametrize(
    "case", ["padded", *(pytest.param(case, marks=slow) for case in ("plain", "causal", "bias"))]
)
def test_error_is_at_most_twice_the_fused_kernels(dtype, spread, case):
    tensors, options = qkv((1, 1), 197, 197, 64, dtype=dtype, spread=spread), {"is_causal": case == "causal"}
    masks = {"padded": torch.arange(197)[None] < 150, "bias": torch.randn(197, 197).to(dtype)}
    with tiles_of(256, 64):
        ours = triton(tensors, mask := masks.get(case), **options)
    fused = on_device(F.scaled_dot_product_attention, tensors, mask, **options)
    for mine, theirs, truth in zip(ours, fused, exact(tensors, mask, **options), strict=True):
        assert error(mine, truth) <= 2 * error(theirs, truth)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_offsets_that_keys_and_values_share_cost_no_accuracy(dtype):
    query, key, value = qkv((1, 1), 197, 197, 64)
    tensors = [
        tensor.to(dtype) for tensor in (query, key + 16 * torch.randn(64), value + 4 * torch.randn(64))
    ]
    with tiles_of(256, 64):
        for ours, truth in zip(triton(tensors), exact(tensors), strict=True):
            assert error(ours, truth) < torch.finfo(dtype).eps / 2


def test_a_row_of_minus_1e9_is_an_ordinary_bias():
    tensors, mask = qkv((1, 1)), torch.zeros(9, 11)
    mask[3] = -1e9
    assert_all_close(triton(tensors, mask), exact(tensors), 1e-5)


@pytest.mark.parametrize("dtype", [DTYPES[0], *(pytest.param(dtype, marks=slow) for dtype in DTYPES[1:])])
@pytest.mark.parametrize("junk", [torch.nan, pytest.param(torch.inf, marks=slow)])
@pytest.mark.parametrize("kind", ["learned", "keys", pytest.param("boolean", marks=slow)])
def test_dead_positions_are_exactly_zero_and_what_they_hold_changes_nothing(dtype, junk, kind):
    (query, key, value), mask = qkv((2, 1), dtype=dtype), holey_mask()[:2, :, : 1 if kind == "keys" else 9]
    options = {"is_causal": kind == "keys", "dropout_p": 0.2}
    allowed = spelled_out(mask, query, key, options["is_causal"])
    if kind == "learned":
        mask = torch.randn(mask.shape).masked_fill(~mask, -torch.inf).requires_grad_()
    upstream = torch.randn_like(query)
    clean = triton((query, key, value), mask, upstream, **options)
    dead_queries, dead_keys = ~allowed.any(-1)[..., None], ~allowed.any(-2)[..., None]
    for result, dead in zip(
        clean, (dead_queries, dead_queries, dead_keys, dead_keys, ~allowed), strict=False
    ):
        assert not result.masked_select(dead).any()
    dirty = [query.masked_fill(dead_queries, junk), *(t.masked_fill(dead_keys, junk) for t in (key, value))]
    assert_same_bits(triton(dirty, mask, upstream.masked_fill(dead_queries, junk), **options), clean)


@pytest.mark.parametrize("which", [0, pytest.param(1, marks=slow), pytest.param(2, marks=slow), 3])
def test_a_nan_that_is_attended_to_shows(which):
    inputs = [*qkv((1, 1)), torch.where(holey_mask()[:1], 0.0, -torch.inf)]
    inputs[which][0, 0, 1, 1] = torch.nan
    output, grad_query, *_ = triton(inputs[:3], inputs[3])
    assert output[0, 0, 1].isnan().any()
    assert grad_query[0, 0, 1].isnan().any()
    assert not output[0, 0, 2].any()


def test_a_nan_in_a_bias_for_keys_shows():
    mask = torch.zeros(1, 11).index_fill(1, torch.tensor(4), torch.nan)
    output = triton(qkv((1, 1)), mask, is_causal=True)[0]
    assert output[0, 0].isnan().all(-1).tolist() == [False] * 4 + [True] * 5


def test_the_mask_may_change_before_backward():
    def then_overwrite(*args, attn_mask):
        output = masked_safe(*args, attn_mask)
        attn_mask.zero_()
        return output

    tensors, mask = qkv((1, 1)), holey_mask()[:1]
    assert_same_bits(on_device(then_overwrite, tensors, mask.clone()), triton(tensors, mask))


@pytest.mark.parametrize("dtype", DTYPES)
def test_scores_that_fit_float32_give_finite_results(dtype):
    query, _, value = qkv((1, 1), 9, 9, 64, dtype=dtype)
    huge = query.sign() * (6e4 if dtype == torch.float16 else 6e18)
    assert all(result.isfinite().all() for result in triton([huge, huge, value]))
    forty = torch.full((1, 1, 4, 64), 40.0, dtype=dtype)
    assert all(result.isfinite().all() for result in triton([forty] * 3))


@pytest.mark.parametrize(("size", "gradients"), [(0.01, 300), (100, 1e-3)])
def test_a_score_gradient_may_lie_outside_float16(size, gradients):
    query, key, value = qkv((1, 1), 4, 40, 64, dtype=torch.float16)
    value[:, :, 32:] *= 8  # so that the gain must fall on the way
    tensors, upstream = [query * size, key * size, value * gradients], torch.randn_like(query) * gradients
    options = {"upstream": upstream, "scale": 0.125 / max(size, 1) ** 2}
    for ours, truth in zip(triton(tensors, **options), exact(tensors, **options), strict=True):
        assert error(ours, truth) < 1.5 * error(truth.half(), truth) + 1e-3


@slow
def test_it_compiles_whole():
    tensors, mask = qkv((3, 2)), holey_mask()
    compiled = torch.compile(masked_safe, backend="aot_eager" if INTERPRETED else "inductor", fullgraph=True)
    assert_same_bits(on_device(compiled, tensors, mask), triton(tensors, mask))


def test_other_calls_take_the_portable_kernel_and_say_why(caplog):
    assert kernel_of(*qkv(dtype=torch.float64)) == "portable"
    assert kernel_of(*qkv(width=160)) == "portable"
    assert kernel_of(*qkv(), attn_mask=torch.zeros(9, 11, dtype=torch.float64, device=DEVICE)) == "portable"
    assert "head widths up to 128" in caplog.text
    assert "no mask in torch.float64" in caplog.text


@pytest.mark.parametrize("shortened", [True, pytest.param(False, marks=slow)])
def test_it_passes_its_self_test_and_a_wrong_kernel_does_not(shortened, monkeypatch):
    if shortened:
        monkeypatch.setattr(dispatch, "_TEST_TOKENS", 16)
        monkeypatch.setattr(dispatch, "_TEST_LIVE_KEYS", 9)
    monkeypatch.setattr(dispatch, "self_test", SELF_TEST)
    mask = bias(9, 11).to(DEVICE)
    with tiles_of(256, 64):
        assert kernel_of(*qkv(), attn_mask=mask, is_causal=True, dropout_p=0.1) == "triton"
        forward = launch.forward
        monkeypatch.setattr(launch, "forward", lambda call: forward(call._replace(scale=1.01 * call.scale)))
        with pytest.raises(AttentionError, match="triton kernel is wrong"):
            kernel_of(*qkv())
