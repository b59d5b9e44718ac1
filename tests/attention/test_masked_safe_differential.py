"""Seeded random calls on every kernel that runs on a CPU, against the formula in float64."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from tests.attention.harness import DTYPES, assert_same_bits, error, on_kernels, run
from vitmask.attention import masked_safe
from vitmask.attention.backends.masked_safe.kernel import dropout_mask, dropout_seeds

TOLERANCES = {torch.float64: 1e-12, torch.float32: 5e-6, torch.bfloat16: 1e-2, torch.float16: 1e-3}


@pytest.fixture(autouse=True)
def _unwritten_memory_holds_nan(monkeypatch):
    """In this mode, torch fills whatever `empty` gives."""
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def laid_out(tensor, choose):
    """The same values with other strides."""
    layout = choose(["contiguous", "heads together", "transposed", "gaps"])
    if layout == "gaps":
        return tensor.repeat_interleave(2, -1)[..., 1::2]
    axes = {"contiguous": (0, 0), "heads together": (1, 2), "transposed": (2, 3)}[layout]
    return tensor.transpose(*axes).contiguous().transpose(*axes)


def random_mask(scores_shape, dtype, choose):
    shape = [choose([size, size, 1]) for size in scores_shape]
    i, j = torch.arange(shape[2])[:, None], torch.arange(shape[3])
    allowed = choose(
        [
            torch.ones(shape, dtype=torch.bool),
            torch.rand(shape) < 0.6,
            (torch.rand(*shape[:3], 1) < 0.8) & (torch.rand(*shape[:2], 1, shape[3]) < 0.8),
            (j < torch.randint(shape[3] + 1, (*shape[:2], 1, 1))).expand(shape),
            (((i - j).abs() < 20) | (j == 0)).expand(shape),
            ((i // 40 == j // 40) & (torch.rand(shape[3]) < 0.9)).expand(shape),
        ]
    )
    kind = choose(["boolean", "zeros", "bias", "learned", "learned"])
    if kind == "boolean":
        return laid_out(allowed, choose)
    dtype = choose([dtype, torch.promote_types(dtype, torch.float32)])
    bias = (torch.randn(shape) * (kind != "zeros")).to(dtype)
    bias = bias.masked_fill(~allowed, choose([-torch.inf, torch.finfo(dtype).min]))
    return laid_out(bias, choose).requires_grad_(kind == "learned")


def random_call(seed, dtype):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    batch, heads = choose([1, 2, 3]), choose([1, 2])
    queries, keys = choose([1, 5, 64, 65, 150]), choose([1, 7, 32, 129, 200])
    width, value_width = choose([1, 16, 40, 136]), choose([3, 16, 64, 160])
    if min(queries, keys) == 1:  # a gradient of one number can cancel by chance, and break any relative bound
        width = max(width, 16)
    shapes = (queries, width), (keys, width), (keys, value_width), (queries, value_width)
    *tensors, upstream = (laid_out(torch.randn(batch, heads, *shape).to(dtype), choose) for shape in shapes)
    mask = random_mask((batch, heads, queries, keys), dtype, choose) if choose(range(5)) else None
    options = {
        "dropout_p": choose([0, 0, 0.3]),
        "is_causal": choose([False, False, True]),
        "scale": choose([1, 1, -0.3, 0]) * width**-0.5,
    }
    return tensors, mask, upstream, options


def spelled_out(mask, query, key, is_causal):
    """Which pairs are allowed, (B, H, L, S)."""
    allowed = torch.ones(*query.shape[:3], key.shape[2], dtype=torch.bool)
    if mask is not None:
        allowed &= mask > torch.finfo(mask.dtype).min if mask.is_floating_point() else mask
    return allowed.tril() if is_causal else allowed


def formula(query, key, value, attn_mask, allowed, dropout_p, scale):
    scores = query @ key.mT * scale
    if attn_mask is not None and attn_mask.is_floating_point():
        scores = scores + attn_mask.masked_fill(~allowed, 0)
    weights = scores.masked_fill(~allowed, -1e300).softmax(-1) * allowed
    if dropout_p:
        kept = dropout_mask(dropout_seeds(query), slice(0, query.shape[2]), key.shape[2], dropout_p)
        weights = weights * kept / (1 - dropout_p)
    return weights @ value


def seeded(*arguments, **options):
    torch.manual_seed(0)
    return run(*arguments, **options)


def check_call(seed, dtype):
    tensors, mask, upstream, options = random_call(seed, dtype)
    allowed = spelled_out(mask, *tensors[:2], options["is_causal"])
    wide_mask = mask.double() if mask is not None and mask.is_floating_point() else mask
    settings = {"allowed": allowed, "dropout_p": options["dropout_p"], "scale": options["scale"]}
    expected = seeded(formula, [tensor.double() for tensor in tensors], wide_mask, upstream, **settings)

    dead_queries, dead_keys = ~allowed.any(-1)[..., None], ~allowed.any(-2)[..., None]
    for tensor, dead in zip([upstream, *tensors], [dead_queries] * 2 + [dead_keys] * 2, strict=True):
        tensor.masked_fill_(dead, torch.nan)
    results = seeded(masked_safe, tensors, mask, upstream, **options)
    for ours, truth in zip(results, expected, strict=True):
        # The floor is for sums that cancel, as a one-column mask's gradient does.
        floor = math.sqrt(truth.numel()) * 0.02
        assert (ours - truth).norm() <= TOLERANCES[dtype] * max(truth.norm(), floor), f"seed {seed}"
        assert ours.shape == truth.shape
    for result, dead in zip(results, [dead_queries] * 2 + [dead_keys] * 2, strict=False):
        assert not result.masked_select(dead).any(), f"seed {seed}"


@on_kernels(*DTYPES)
@pytest.mark.parametrize("count", [6, pytest.param(150, marks=pytest.mark.slow)])
def test_random_calls_agree_with_the_formula(dtype, count, request):
    first = random.Random(request.node.name).randrange(10**6)  # each kernel gets other calls
    for seed in range(first, first + count):
        check_call(seed, dtype)


@on_kernels(torch.float32, torch.bfloat16)
@pytest.mark.parametrize("spread", [pytest.param(1, marks=pytest.mark.slow), 8])
@pytest.mark.parametrize(
    "case", ["wide values", "narrow values", "causal", "learned bias", "key bias", "window"]
)
def test_error_is_at_most_twice_torchs_with_every_option(dtype, spread, case):
    value_width = {"wide values": 96, "narrow values": 16}.get(case, 64)
    query, key, value = (torch.randn(1, 2, 197, width) for width in (64, 64, value_width))
    tensors = [tensor.to(dtype) for tensor in (query * spread, key, value)]
    mask = {
        "learned bias": torch.randn(1, 2, 197, 197).to(dtype).requires_grad_(),
        "key bias": torch.randn(1, 2, 1, 197).to(dtype).requires_grad_(),
        "window": torch.ones(197, 197, dtype=torch.bool).tril(20).triu(-20),
    }.get(case)
    wide_mask = mask.double() if case.endswith("bias") else mask
    sdpa, options = F.scaled_dot_product_attention, {"is_causal": case == "causal"}
    truths = run(sdpa, [tensor.double() for tensor in tensors], wide_mask, **options)
    ours, theirs = (run(backend, tensors, mask, **options) for backend in (masked_safe, sdpa))
    for mine, torchs, truth in zip(ours, theirs, truths, strict=True):
        assert error(mine, truth) <= 2 * error(torchs, truth)


@on_kernels(torch.float32)
def test_dropout_repeats_with_the_seed_and_differs_without(dtype):
    tensors = list(torch.randn(3, 2, 2, 20, 8))
    first = seeded(masked_safe, tensors, dropout_p=0.5)
    assert not torch.equal(masked_safe(*tensors, dropout_p=0.5), first[0])
    assert_same_bits(seeded(masked_safe, tensors, dropout_p=0.5), first)
    assert not any(result.any() for result in run(masked_safe, tensors, dropout_p=1.0))


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropped_weights_look_independent(rate):
    """Each statistic is standard normal for independent draws."""
    zeros, values = torch.zeros(2, 2, 256, 1), torch.eye(256).expand(2, 2, -1, -1)
    dropped = (masked_safe(zeros, zeros, values, dropout_p=rate) == 0).double()
    z = (dropped - rate) / math.sqrt(rate * (1 - rate))
    neighbours = [z * z.roll(1, axis) for axis in range(4)]
    squares = neighbours[2] * neighbours[2].roll(1, 3)  # a hash of row XOR column could tie these four
    for terms in (z, neighbours[0][0], neighbours[1][:, 0], *neighbours[2:], squares, (z * z.mT).triu(1)):
        assert abs(terms.sum()) < 4 * math.sqrt(terms.count_nonzero())
    for axis in (2, 3):
        assert 0.85 < (z.sum(axis) / 16).std() < 1.15
