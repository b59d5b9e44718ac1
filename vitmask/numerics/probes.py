"""Probes: measurements of a backend against float64 on the queries, keys and values that a model produces."""

import math
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor, nn

from vitmask.attention.adapter import Adapter
from vitmask.attention.call import Call
from vitmask.attention.swap import observing
from vitmask.numerics.attention_weights import attention_weights, mean_entropy, wrong_softmax_axis
from vitmask.numerics.differentiate import differentiate, random_upstream
from vitmask.numerics.finite_differences import wrong_gradient
from vitmask.numerics.oracle import Oracle, visible, worst
from vitmask.numerics.precision import autocast_to, isolated
from vitmask.numerics.variant_oracle import oracle_for, widest_copy

Measurement = dict[str, float | str | bool | None]


def probe(model: nn.Module, forward: Callable[[], object], dtype: torch.dtype) -> dict[str, Measurement]:
    """One measurement per attention site. `forward` runs the model on a few images.

    It is a pass of its own, in eval mode and with a forked random state, so training cannot feel it.
    """
    with isolated(next(model.parameters()).device):
        return {
            site: _measure(backend, call, dtype)
            for site, (backend, call) in capture_calls(model, forward, dtype).items()
            if all(tensor.isfinite().all() for tensor in call[:3])  # else an earlier layer is to blame
        }


def capture_calls(
    model: nn.Module, forward: Callable[[], object], dtype: torch.dtype
) -> dict[str, tuple[Adapter, Call]]:
    """For each site, copies of its backend and of the call that `forward` makes there in eval mode."""
    calls: dict[str, tuple[Adapter, Call]] = {}

    def capture(site: str, backend: Adapter, call: Call) -> Tensor:
        calls[site] = backend.isolated_copy(), call.cloned().as_autocast_sees_it()._replace(dropout_p=0.0)
        return backend(call)

    modes = {module: module.training for module in model.modules()}
    try:
        with (
            torch.no_grad(),
            autocast_to(next(model.parameters()).device, dtype),
            observing(model.eval(), capture),
        ):
            forward()
    finally:
        for module, training in modes.items():
            module.training = training
    return calls


def _measure(backend: Adapter, call: Call, dtype: torch.dtype) -> Measurement:
    # What a fully masked row returns is a convention, not an error. A NaN there still counts.
    live = visible(call).any(-1, keepdim=True)
    upstream = random_upstream(call) * live
    oracle = oracle_for(backend, call, upstream)
    softmax = oracle if isinstance(oracle, Oracle) else oracle.softmax
    in_float32 = backend.isolated_copy(torch.float32)

    def against_oracle(subject: Adapter, precision: torch.dtype) -> Measurement:
        torch.manual_seed(0)
        results = differentiate(subject, call.to(precision), upstream, autocast=precision)
        results["output"] = results["output"] * live
        output, *gradients = deviations = oracle.judge(results, precision)
        return {
            "output_error": output.error,
            "gradient_error": max(gradient.error for gradient in gradients),
            "budget_used": worst(deviations).budget_used,
            "worst": worst(deviations).subject,
            "finite": math.isfinite(worst(deviations).budget_used),
        }

    found = against_oracle(backend, dtype)
    full: Measurement = {}
    with suppress(Exception):  # a kernel for half precision only; the verdict says that float32 is missing
        full = found if dtype == torch.float32 else against_oracle(in_float32, torch.float32)

    if not backend.variant and float((full or found)["budget_used"] or 0) <= 1:
        weights: Tensor | None = softmax.weights
    else:
        weights = attention_weights(*((in_float32, call.to(torch.float32)) if full else (backend, call)))
    measurement: Measurement = {
        "max_score": softmax.scores.abs().max().item(),
        "entropy": None if weights is None else mean_entropy(weights, live).mean().item(),
        **found,
        **{f"float32_{name}": value for name, value in full.items()},
    }
    if backend.variant:
        measurement["judged_against"] = "itself" if backend.reference is None else "reference"
        fault = _backward_fault(backend, call, upstream) if found["finite"] else None
        measurement["fault"] = fault or (wrong_softmax_axis(weights) if backend.reference is None else None)
    return measurement


def _backward_fault(backend: Adapter, call: Call, upstream: Tensor) -> str | None:
    backend, call = widest_copy(backend, call)
    torch.manual_seed(0)
    return wrong_gradient(backend, call, upstream, differentiate(backend, call, upstream))
