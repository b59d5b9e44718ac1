"""Probes and the judge, on stand-ins that behave as the source of torch's GPU kernels says."""

import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.numerics.coarse import to_tf32
from tests.numerics.test_probes import probed
from vitmask.attention import reference, sdpa
from vitmask.attention.adapter import Adapter
from vitmask.attention.call import Call
from vitmask.errors import AttentionError
from vitmask.numerics import probes
from vitmask.numerics.judge import Verdict, judge
from vitmask.numerics.runner import Runner

CPU = torch.device("cpu")


def call_of(tokens):
    return Call(*torch.randn(3, 1, 2, tokens, 32, generator=torch.Generator().manual_seed(0)))


def test_a_backward_pass_that_assumes_its_first_strides_is_not_accused():
    """cuDNN's, up to torch 2.13: the key of its cache holds the strides of the inputs alone."""

    def cudnn(q, k, v):
        def as_first_seen(upstream):
            return upstream.as_strided(upstream.shape, graphs.setdefault(q.stride(), upstream.stride()))

        (output := sdpa(q, k, v)).register_hook(as_first_seen)
        return output

    graphs, runner, call = {}, Runner(Adapter(cudnn), CPU), call_of(16)
    as_in_training = torch.randn(1, 16, 2, 32).transpose(1, 2)
    assert judge(runner, call, as_in_training).verdict == judge(runner, call).verdict == Verdict.WITHIN_BUDGET


class Cublas(TorchDispatchMode):
    """Rounds the inputs of float32 products while torch allows TF32."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        is_allowed = torch.get_float32_matmul_precision() != "highest"
        if operator is torch.ops.aten.bmm.default and is_allowed and args[0].dtype == torch.float32:
            args = [to_tf32(factor, truncate=False) for factor in args]
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize(("factor", "is_rounding"), [(1.0, True), (1.0005, False)])
def test_tf32_does_not_widen_the_budget(factor, is_rounding, tmp_path):
    torch.set_float32_matmul_precision("high")
    try:
        with Cublas():
            site = probed(tmp_path, lambda q, k, v: reference(q * factor, k, v))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert site["budget_used"] > 1
    assert (site["float32_budget_used"] < 1) == is_rounding
    assert not site.get("float32_is_rounding")


@pytest.mark.parametrize(
    ("rate", "is_pinned", "kernel"), [(0.125, True, "cudnn"), (0.125, False, "cudnn"), (0.1, False, "flash")]
)
def test_the_kernel_that_trains_is_probed_whatever_dropout_it_takes(
    rate, is_pinned, kernel, tmp_path, monkeypatch
):
    def choosing(q, k, v, dropout_p=0.0):
        if is_pinned and dropout_p * 16 % 1:
            raise AttentionError("torch's cudnn kernel cannot run this call.")
        return reference(q, k, v, dropout_p=dropout_p)

    monkeypatch.setattr(
        probes, "kernel_name", lambda _, call, output: "flash" if call.dropout_p * 16 % 1 else "cudnn"
    )
    site = probed(tmp_path, choosing, dropout=rate)
    assert (site["kernel"], site["dropout_p"], site["fault"]) == (kernel, rate, None)
    assert site["budget_used"] < 1


def three_passes(a, b):
    """a @ b from three TF32 products, on tensor cores that cut the sum toward zero every eight terms."""
    a_high, b_high = to_tf32(a, True), to_tf32(b, True)
    pairs = (to_tf32(a - a_high, True), b_high), (a_high, to_tf32(b - b_high, True)), (a_high, b_high)
    total = 0
    for start in range(0, a.shape[-1], 8):
        for left, right in pairs:
            total = total + left[..., start : start + 8].double() @ right[..., start : start + 8, :].double()
            total = (total.view(torch.int64) & -(2**29)).view(torch.float64)
    return total.float()


def on_tensor_cores(q, k, v, factor):
    weights = (q @ k.mT * factor * q.shape[-1] ** -0.5).softmax(-1)
    output = weights @ v
    return output + (three_passes(weights, v) - output).detach()


@pytest.mark.parametrize(
    ("factor", "verdict"), [(1.0, Verdict.COARSER_ROUNDING), (1.0005, Verdict.OTHER_FORMULA)]
)
def test_three_tf32_passes_are_rounding_and_hide_no_wrong_scale(factor, verdict):
    runner = Runner(Adapter(functools.partial(on_tensor_cores, factor=factor)), CPU)
    assert judge(runner, call_of(576)).verdict == verdict
