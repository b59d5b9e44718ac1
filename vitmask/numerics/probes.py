"""Probes: measurements of a backend against float64 on the queries, keys and values that a model produces."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from vitmask.attention.adapter import Adapter
from vitmask.attention.call import Call
from vitmask.attention.inspection import kernel_name
from vitmask.numerics.attention_weights import attention_weights, mean_entropy, wrong_softmax_axis
from vitmask.numerics.capture import Captured, Loss, capture_calls
from vitmask.numerics.checks import formula
from vitmask.numerics.checks.cases import Cases
from vitmask.numerics.checks.report import Grade
from vitmask.numerics.differentiate import Results, random_upstream, run_seeded, subject_of
from vitmask.numerics.finite_differences import wrong_gradient
from vitmask.numerics.lost_gradient import LOST, better_backend, largest_gradient_error
from vitmask.numerics.oracle import Oracle, visible, worst
from vitmask.numerics.precision import HALF, reseed, unnoticed, without_tf32
from vitmask.numerics.rounding import is_rounding
from vitmask.numerics.subject import Subject, judging_device, on
from vitmask.numerics.variant_oracle import VariantOracle, oracle_for, widest_copy

Measurement = dict[str, float | str | bool | None]

TOKENS = 128  # per site: enough for a steady error, and few enough to cost little in float64
_DROPS_NOTHING = 1e-30  # a rate that chooses the kernel with dropout, and leaves its result exact


def probe(
    model: nn.Module,
    forward: Callable[[], Any],
    dtype: torch.dtype,
    *,
    loss: Loss | None = None,
    compiler: str | None = None,
) -> dict[str, Measurement]:
    """One measurement per attention site. It is a pass of its own, which training cannot feel.

    Args:
        model: A swapped model, or one that calls torch's SDPA.
        forward: Runs the model on a few images.
        dtype: What autocast computes in, or float32 without it.
        loss: The loss of what `forward` returns. Without it, the upstream gradient is random.
        compiler: The `torch.compile` backend that the model trains through.
    """
    with unnoticed(next(model.parameters()).device):
        return {
            site: _measure(_first_images(captured), compiler)
            for site, captured in capture_calls(model, forward, dtype, loss).items()
            if all(
                tensor.isfinite().all() for tensor in captured.call[:3]
            )  # else an earlier layer is to blame
        }


def _measure(captured: Captured, compiler: str | None) -> Measurement:
    device = captured.call.query.device
    backend = Subject.of(captured.backend, device, autocast=captured.autocast)
    call = _as_leaves(on(judging_device(device), captured.call))
    call, dropout_p = call._replace(dropout_p=0.0), call.dropout_p
    # What a fully masked row returns is a convention, not an error. A NaN there still counts.
    live = visible(call).any(-1, keepdim=True)
    noise = random_upstream(call) * live
    real = _normalised(captured.upstream, noise, live)
    trained, rate = _as_in_training(backend, call, dropout_p)

    def runner(subject: Adapter) -> Callable[[Call, Tensor], Results]:
        def run(call: Call, upstream: Tensor) -> Results:
            results = run_seeded(subject, call._replace(dropout_p=rate), upstream)
            return results | {"output": results["output"] * live}

        return run

    # The formula: in true float32, with a gradient that reaches every token.
    in_float32, wide = _in_float32(trained), call.to(torch.float32)
    with without_tf32():
        oracle, full = oracle_for(backend, wide, noise), {}
        with suppress(Exception):  # a kernel for half precision only; the verdict says that it is missing
            full = _judge(backend, runner(in_float32), oracle, runner(in_float32)(wide, noise))
    # The arithmetic: all as it is in training.
    upstream, run = noise if real is None else real, runner(trained.compiled_by(compiler))
    results = run(call, upstream)
    with without_tf32():
        real_oracle = oracle_for(backend, call, upstream)
    found = _judge(backend, run, real_oracle, results, noise)

    softmax = oracle if isinstance(oracle, Oracle) else oracle.softmax
    with without_tf32():
        if not backend.variant and float((full or found)["budget_used"] or 0) <= 1:
            weights: Tensor | None = softmax.weights
        else:
            weights = attention_weights(*((_in_float32(backend), wide) if full else (backend, call)))
        measurement: Measurement = {
            "max_score": softmax.scores.abs().max().item(),
            "entropy": None if weights is None else mean_entropy(weights, live).mean().item(),
            "dtype": str(call.value.dtype).removeprefix("torch."),
            "dropout_p": dropout_p,
            "tokens": call.key.shape[-2],
            "kernel": _kernel(trained, on(device, call._replace(dropout_p=rate))),
            "upstream": "random" if real is None else "real",
            **found,
            **(_gradient_figures(real_oracle, results, device) if found["finite"] else {}),
            **{f"float32_{name}": value for name, value in full.items()},
        }
        if backend.variant:
            measurement["judged_against"] = "itself" if backend.reference is None else "reference"
            fault = _backward_fault(backend, call, noise) if found["finite"] else None
            measurement["fault"] = fault or (wrong_softmax_axis(weights) if not backend.reference else None)
        elif dropout_p:
            measurement["fault"] = _dropout_fault(trained, call, rounds=bool(full.get("is_rounding")))
    return measurement


def _judge(
    backend: Adapter,
    run: Callable[[Call, Tensor], Results],
    oracle: Oracle | VariantOracle,
    results: Results,
    noise: Tensor | None = None,
) -> Measurement:
    output, *gradients = deviations = oracle.judge(results, oracle.call.value.dtype)
    used = worst(deviations).budget_used
    found: Measurement = {
        "output_error": output.error,
        "gradient_error": max(gradient.error for gradient in gradients),
        "budget_used": used,
        "worst": worst(deviations).subject,
        "output_is_off": output.budget_used > 1,
        "finite": math.isfinite(used),
    }
    if 1 < used < math.inf and (not backend.variant or backend.reference is not None):
        if noise is not None:  # a real gradient may reach a single token, which is too few to judge by
            oracle, results = oracle_for(backend, oracle.call, noise), run(oracle.call, noise)
            deviations = oracle.judge(results, oracle.call.value.dtype)
        found["is_rounding"] = is_rounding(backend, run, oracle, results, deviations)
    return found


def _gradient_figures(oracle: Oracle | VariantOracle, results: Results, device: torch.device) -> Measurement:
    part, error, bias = largest_gradient_error(results, oracle.truth)
    if error < LOST or oracle.call.value.dtype not in HALF:
        return {"gradient_bias": bias}
    name, its_error = better_backend(oracle, device) or (None, None)
    lost: Measurement = {
        "lost": subject_of(part),
        "lost_error": error,
        "better": name,
        "better_error": its_error,
    }
    return {"gradient_bias": bias, **lost}


def _first_images(captured: Captured) -> Captured:
    backend, call, autocast, upstream = captured
    images = -(-TOKENS // call.key.shape[-2])
    if call.query.ndim != 4 or len(call.query) <= images or backend.takes_context or backend.reference:
        return captured
    first = [item[:images] if isinstance(item, Tensor) and item.ndim == 4 else item for item in call]
    return Captured(backend, Call(*first), autocast, None if upstream is None else upstream[:images])  # type: ignore[arg-type]


def _as_leaves(call: Call) -> Call:
    mask = call.attn_mask
    return call if mask is None else call._replace(attn_mask=mask.detach().requires_grad_(mask.requires_grad))


def _normalised(upstream: Tensor | None, like: Tensor, live: Tensor) -> Tensor | None:
    """Scaled exactly to a usual size. None if it says nothing, as below a zero-initialised head."""
    if upstream is None or not 1e-30 < (peak := (upstream.to(like) * live).abs().max().item()) < math.inf:
        return None
    return (upstream.to(like) * live * 2.0 ** (2 - math.frexp(peak)[1])).to(upstream.dtype).to(like)


def _as_in_training(backend: Subject, call: Call, dropout_p: float) -> tuple[Subject, float]:
    """The backend in training mode and a dropout rate that takes its path, unless that makes it random."""
    trained, rate = backend, _DROPS_NOTHING if dropout_p else 0.0
    if backend.module is not None and not backend.variant:
        trained = Subject.of(backend.isolated_copy(), backend.device, autocast=backend.autocast)
        trained.module.train()  # type: ignore[union-attr]
    if rate or trained is not backend:
        with torch.no_grad():
            first, second = (trained(call.cloned()._replace(dropout_p=rate)).nan_to_num() for _ in range(2))
        if not torch.equal(first, second):
            return backend, 0.0
    return trained, rate


def _in_float32(backend: Subject) -> Adapter:
    copy = backend.isolated_copy(torch.float32)
    if copy.module is not None and backend.module is not None:
        copy.module.train(backend.module.training)
    return copy


def _kernel(backend: Adapter, call: Call) -> str:
    with torch.enable_grad():
        call = call._replace(query=call.query.detach().requires_grad_()).cloned()
        return kernel_name(backend, call, backend(call))


def _backward_fault(backend: Adapter, call: Call, upstream: Tensor) -> str | None:
    backend, call = widest_copy(backend, call)
    return wrong_gradient(backend, call, upstream)


def _dropout_fault(backend: Subject, call: Call, rounds: bool) -> str | None:
    with torch.no_grad(), suppress(Exception):  # it may fit no other shape than the model's
        reseed(backend.device)
        grade, detail = formula.dropout(backend, Cases(call.query.device, call.value.dtype), rounds=rounds)
        return detail if grade == Grade.FAIL else None
    return None
