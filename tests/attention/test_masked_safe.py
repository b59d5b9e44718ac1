"""The guarantees of docs/attention.md, in order, on every kernel that runs on a CPU."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.attention.harness import (
    C_KERNELS,
    DTYPES,
    assert_all_close,
    assert_same_bits,
    error,
    exact,
    holey_mask,
    in_c,
    on_kernels,
    qkv,
    run,
)
from vitmask.attention import masked_safe
from vitmask.attention.backends.masked_safe import operators
from vitmask.errors import AttentionError


@on_kernels(*DTYPES)
@pytest.mark.parametrize("lowest", [False, True])
def test_false_minus_infinity_and_the_lowest_value_all_block(dtype, lowest):
    tensors, mask = qkv((3, 2), dtype=dtype), holey_mask()
    as_float = torch.zeros(mask.shape, dtype=dtype).masked_fill(
        ~mask, torch.finfo(dtype).min if lowest else -torch.inf
    )
    assert_same_bits(run(masked_safe, tensors, as_float), run(masked_safe, tensors, mask))


@on_kernels(*DTYPES)
def test_a_row_of_minus_1e9_is_an_ordinary_bias(dtype):
    tensors, bias = qkv(dtype=dtype), torch.zeros(9, 11)
    bias[4] = -1e9
    tolerance = {torch.bfloat16: 2e-2, torch.float16: 2e-3}.get(dtype, 1e-5)
    assert_all_close(run(masked_safe, tensors, bias), exact(tensors), tolerance)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("shape", [(3, 1, 9, 11), (3, 2, 1, 11), (3, 1, 9, 1), (11,), ()])
@pytest.mark.parametrize("learned", [False, True])
@on_kernels(torch.float64)
def test_masks_with_dead_rows_agree_with_float64(dtype, shape, is_causal, learned):
    tensors, allowed = qkv((3, 2), dtype=torch.float64), torch.rand(shape) < 0.5
    bias = torch.randn(shape, dtype=torch.float64).masked_fill(~allowed, -torch.inf).requires_grad_()
    mask = bias if learned else allowed
    visible = torch.ones(9, 11, dtype=torch.bool).tril(0 if is_causal else 11)
    whole = (mask.masked_fill(~visible, -torch.inf) if learned else mask & visible).expand(3, 2, 9, 11)
    expected = exact(tensors, whole)
    if learned:
        expected[4] = expected[4].sum_to_size(shape)
    assert_all_close(run(masked_safe, tensors, mask, is_causal=is_causal), expected, 1e-11)


@pytest.mark.parametrize("shape", [(3, 1, 9, 11), (3, 2, 1, 11), (3, 1, 9, 1), (11,), ()])
@pytest.mark.parametrize("boolean", [False, True])
@on_kernels(torch.float32, torch.bfloat16, kernels=C_KERNELS)
def test_masks_with_dead_rows_agree_with_float64_in_c(dtype, shape, boolean):
    tolerance = 2e-2 if dtype == torch.bfloat16 else 5e-6
    tensors, allowed = qkv((3, 2), dtype=dtype), torch.rand(shape) < 0.5
    mask = allowed if boolean else torch.randn(shape).masked_fill(~allowed, -torch.inf)
    assert_all_close(run(in_c, tensors, mask), exact(tensors, mask.expand(3, 2, 9, 11)), tolerance)


@on_kernels(*DTYPES)
@pytest.mark.parametrize("junk", [torch.nan, torch.inf, -torch.inf])
def test_dead_positions_are_exactly_zero_and_what_they_hold_changes_nothing(dtype, junk):
    (query, key, value), mask = qkv((3, 2), dtype=dtype), holey_mask()
    upstream = torch.randn_like(query)
    clean = run(masked_safe, (query, key, value), mask, upstream)
    dead_queries, dead_keys = ~mask.any(-1)[..., None], ~mask.any(-2)[..., None]
    for result, dead in zip(clean, (dead_queries, dead_queries, dead_keys, dead_keys), strict=True):
        assert not result.masked_select(dead).any()

    dirty = [query.masked_fill(dead_queries, junk), *(t.masked_fill(dead_keys, junk) for t in (key, value))]
    assert_same_bits(run(masked_safe, dirty, mask, upstream.masked_fill(dead_queries, junk)), clean)


@on_kernels(*DTYPES[1:3])
def test_keys_beyond_the_last_causal_query_are_dead(dtype):
    tensors = qkv(queries=5, dtype=dtype)
    clean = run(masked_safe, tensors, is_causal=True)
    tensors[1][:, :, 5:] = tensors[2][:, :, 5:] = torch.nan
    assert_same_bits(run(masked_safe, tensors, is_causal=True), clean)


@on_kernels(*DTYPES)
@pytest.mark.parametrize("which", range(4))
def test_a_nan_that_is_attended_to_shows(dtype, which):
    tensors = [
        *qkv((3, 2), dtype=dtype),
        torch.zeros(3, 1, 9, 11).masked_fill(~holey_mask(), -torch.inf),
    ]
    tensors[which][0, 0, 1, 1] = torch.nan
    output = masked_safe(*tensors)
    assert output[0, 0, 1].isnan().any()
    assert not output[0, :, 2].any()
    assert output[2].isfinite().all()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", ["boolean", "float", "learned"])
def test_the_mask_may_change_before_backward(kind, compiled):
    tensors = qkv((3, 2))
    mask = holey_mask() if kind == "boolean" else torch.randn(9, 11, requires_grad=kind == "learned")
    expected = run(masked_safe, tensors, mask)
    backend = torch.compile(masked_safe, backend="aot_eager", fullgraph=True) if compiled else masked_safe

    def then_overwrite(*args, attn_mask):
        output = backend(*args, attn_mask)
        attn_mask.detach().zero_()
        return output

    assert_same_bits(run(then_overwrite, tensors, mask), expected)


@on_kernels(*DTYPES)
def test_scores_that_fit_float32_give_finite_results(dtype):
    size = 6e4 if dtype == torch.float16 else 3e18
    query, _, value = qkv(width=64)
    tensors = [
        (query.sign() * size).to(dtype),
        (query[:, :, :7].sign() * size).to(dtype),
        value[:, :, :7].to(dtype),
    ]
    assert masked_safe(*tensors).isfinite().all()
    forty = torch.full((1, 1, 4, 64), 40.0, dtype=dtype)
    assert all(result.isfinite().all() for result in run(masked_safe, [forty] * 3))


@on_kernels(*DTYPES[1:])
@pytest.mark.parametrize("spread", [1, 4, 16])
@pytest.mark.parametrize("padded", [False, True])
def test_error_is_at_most_twice_the_fused_kernels(dtype, spread, padded):
    tensors = qkv((2, 2), 197, 197, 64, dtype=dtype, spread=spread)
    mask = (torch.arange(197) < torch.tensor([150, 64])[:, None])[:, None, None] if padded else None
    ours, fused = run(masked_safe, tensors, mask), run(F.scaled_dot_product_attention, tensors, mask)
    for mine, theirs, truth in zip(ours, fused, exact(tensors, mask), strict=True):
        assert error(mine, truth) <= 2 * error(theirs, truth)


@on_kernels(torch.bfloat16)
@pytest.mark.parametrize("keys", [240, 255])
def test_error_is_at_most_twice_the_fused_kernels_when_all_scores_are_tied(dtype, keys):
    query, key, value = qkv((2, 2), 8, keys, 64, dtype=torch.bfloat16)
    tensors = [query * 0, key, value]
    truth = exact(tensors)[0]
    assert error(masked_safe(*tensors), truth) <= 2 * error(F.scaled_dot_product_attention(*tensors), truth)


@on_kernels(*DTYPES[1:3])
def test_the_largest_values_do_not_overflow_their_sum(dtype):
    query, key, value = qkv(dtype=dtype)
    assert masked_safe(query, key, torch.full_like(value, 3e38)).isfinite().all()


@pytest.mark.parametrize("is_causal", [False, True])
def test_tracers_and_selective_checkpointing_see_the_whole_call(is_causal):
    backend, tensors = functools.partial(masked_safe, is_causal=is_causal), qkv(width=12)
    saving = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.bmm.default])
    checkpointed = functools.partial(checkpoint, backend, use_reentrant=False, context_fn=saving)
    assert_same_bits(run(checkpointed, tensors), run(backend, tensors))
    graph = make_fx(lambda *inputs: backend(*inputs))(*qkv(width=12))
    assert torch.equal(graph(*tensors), backend(*tensors))


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.largest, self.operators = 0, set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.operators.add(str(func))
        sizes = [leaf.untyped_storage().nbytes() for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
        self.largest = max([self.largest, *sizes])
        return result


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"dropout_p": 0.1}])
@on_kernels(torch.float32, kernels=["this cpu", "one tile"])
def test_memory_is_linear_and_sdpa_is_never_called(dtype, options, monkeypatch):
    monkeypatch.setattr(operators, "in_dispatch_mode", lambda: False)  # or it sees one opaque operator
    largest = []
    for length in (1024, 4096):
        mask = (torch.arange(length) % 7 > 0).expand(1, 1, length, length)
        with Allocations() as seen:
            run(masked_safe, qkv((1, 1), length, length), mask, **options)
        largest.append(seen.largest)
        assert not any("attention" in operator for operator in seen.operators)
    assert largest[1] <= 4 * largest[0]
    assert largest[1] < 4096 * 4096 / 4


def test_a_learned_bias_costs_no_more_than_its_own_size(monkeypatch):
    monkeypatch.setattr(operators, "in_dispatch_mode", lambda: False)
    tensors, bias = qkv((4, 2), 512, 512), torch.randn(512, 512, requires_grad=True)
    with Allocations() as seen:
        run(masked_safe, tensors, bias)
    assert seen.largest == bias.nbytes


@on_kernels(*DTYPES)
def test_same_inputs_same_bits(dtype):
    tensors, mask = qkv((3, 2), dtype=dtype), holey_mask()
    assert_same_bits(run(masked_safe, tensors, mask), run(masked_safe, tensors, mask))


@on_kernels(torch.float64)
def test_backward_drops_the_weights_that_forward_dropped(dtype):
    def seeded(*tensors):
        torch.manual_seed(3)
        return masked_safe(*tensors, dropout_p=0.4)

    inputs = [*qkv((1, 2), 6, 5, 3, dtype=torch.float64), torch.randn(6, 5, dtype=torch.float64)]
    assert torch.autograd.gradcheck(seeded, [tensor.requires_grad_() for tensor in inputs], fast_mode=True)
    assert not masked_safe(*qkv(), dropout_p=1.0).any()


@pytest.mark.parametrize(("batch", "queries", "keys"), [((0, 2), 3, 3), ((2, 2), 0, 3), ((2, 2), 3, 0)])
def test_empty_inputs(batch, queries, keys):
    results = run(masked_safe, qkv(batch, queries, keys))
    assert results[0].shape == (*batch, queries, 8)
    assert not any(result.any() for result in results)


@pytest.mark.parametrize(
    ("change", "remedy"),
    [
        ({"attn_mask": torch.ones(9, 11, dtype=torch.int64)}, r"mask\.bool\(\)"),
        ({"attn_mask": torch.ones(2, 11, dtype=torch.bool)}, "None, None"),
        ({"key": torch.ones(2, 2, 11, 8)}, "enable_gqa"),
        ({"key": torch.ones(2, 3, 11, 8).half()}, "autocast"),
        ({"attn_mask": torch.ones(9, 11, device="meta")}, "one device.*attn_mask on meta"),
        ({"dropout_p": 2}, "between 0 and 1"),
    ],
)
def test_bad_calls_name_the_remedy(change, remedy):
    with pytest.raises(AttentionError, match=remedy):
        masked_safe(**dict(zip(("query", "key", "value"), qkv(), strict=True)) | change)
