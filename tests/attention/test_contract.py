"""What all three backends share."""

import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.attention.harness import assert_all_close, error, exact, qkv, run
from vitmask.attention import masked_safe, reference, sdpa
from vitmask.errors import AttentionError

every_backend = pytest.mark.parametrize("backend", [sdpa, reference, masked_safe])
TOLERANCE = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 1e-2, torch.bfloat16: 8e-2}


@every_backend
@given(
    batch=st.sampled_from([(), (3,), (1, 1), (2, 3), (2, 1, 2)]),
    queries=st.integers(1, 20),
    keys=st.integers(1, 20),
    widths=st.tuples(st.sampled_from([1, 4, 16]), st.sampled_from([3, 16])),
    dtype=st.sampled_from(list(TOLERANCE)),
    masking=st.sampled_from(["none", "causal", "bool", "float", "learned"]),
    broadcast=st.lists(st.booleans(), min_size=5, max_size=5),
    scale=st.sampled_from([None, 0.3]),
    strided=st.booleans(),
)
def test_agrees_with_float64(
    backend, batch, queries, keys, widths, dtype, masking, broadcast, scale, strided
):
    torch.manual_seed(queries * keys)
    tensors = qkv(batch, queries, keys, *widths, dtype=dtype)
    if strided:
        tensors = [tensor.mT.contiguous().mT for tensor in tensors]
    shape = [1 if one else size for size, one in zip((*batch, queries), broadcast, strict=False)] + [keys]
    mask = None
    if masking == "bool":
        mask = torch.rand(shape) < 0.6
        mask[..., 0] = True
    elif masking in ("float", "learned"):
        mask = torch.randn(shape).to(dtype).requires_grad_(masking == "learned")
    options = {"is_causal": masking == "causal", "scale": scale}

    results = run(backend, tensors, mask, **options)

    assert results[0].dtype == dtype
    assert_all_close(results, exact(tensors, mask, **options), TOLERANCE[dtype])


@every_backend
@pytest.mark.parametrize("is_causal", [False, True])
def test_gradcheck(backend, is_causal):
    inputs = qkv((1, 2), 4, 5, 3, dtype=torch.float64)
    if not is_causal:
        inputs.append(torch.randn(2, 1, 5, dtype=torch.float64))
    inputs = [tensor.requires_grad_() for tensor in inputs]
    assert torch.autograd.gradcheck(functools.partial(backend, is_causal=is_causal), inputs)


@every_backend
def test_grouped_heads(backend):
    tensors = [qkv((2, 6))[0], *qkv((2, 2))[1:]]
    assert_all_close(run(backend, tensors, enable_gqa=True), exact(tensors, enable_gqa=True), 1e-5)


@every_backend
def test_keys_broadcast_over_batch_and_heads(backend):
    tensors = [qkv((2, 3))[0], *qkv((1, 1))[1:]]
    assert_all_close(run(backend, tensors), exact(tensors), 1e-5)


@every_backend
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_sets_the_dtype(backend, dtype):
    tensors, bias = qkv(), torch.randn(9, 11)
    tensors[2] = tensors[2].to(dtype)  # as after a float32 q/k norm
    with torch.autocast("cpu", dtype):
        results = run(backend, tensors, bias)
    assert [result.dtype for result in results] == [dtype, torch.float32, torch.float32, dtype]
    assert_all_close(results, exact(tensors, bias), TOLERANCE[dtype])


@every_backend
def test_dropout_drops_that_share_and_rescales(backend):
    query, key, _ = qkv((4, 4), 32, 32)
    identity = torch.eye(32).expand(4, 4, 32, 32)
    weights, dropped = backend(query, key, identity), backend(query, key, identity, dropout_p=0.25)
    kept = dropped != 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.02)
    torch.testing.assert_close(dropped[kept], weights[kept] / 0.75)


def test_reference_has_the_textbooks_hazards():
    mask = torch.ones(9, 11, dtype=torch.bool)
    mask[3] = False
    assert reference(*qkv(), mask)[:, :, 3].isnan().all()
    large = torch.full((1, 1, 4, 64), 40.0, dtype=torch.float16)
    assert reference(large, large, large).isnan().all()
    assert reference(large, large, large, upcast=True).isfinite().all()


def test_upcast_holds_under_autocast():
    tensors = qkv((2, 2), 197, 197, 64, dtype=torch.bfloat16, spread=16)
    with torch.autocast("cpu", torch.bfloat16):
        plain, upcast = reference(*tensors), reference(*tensors, upcast=True)
    assert error(upcast, exact(tensors)[0]) < 2e-3 < 1e-2 < error(plain, exact(tensors)[0])


def test_a_kernel_pin_is_met_or_refused():
    leaves = [tensor.requires_grad_() for tensor in qkv()]
    assert "Flash" in sdpa(*leaves, kernel="flash").grad_fn.name()
    assert "Flash" not in sdpa(*leaves, kernel="math").grad_fn.name()
    with pytest.raises(AttentionError, match="cudnn kernel cannot run"):
        sdpa(*leaves, kernel="cudnn")
    with pytest.raises(AttentionError, match="flash, efficient"):
        sdpa(*leaves, kernel="flsh")
