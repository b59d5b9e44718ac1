"""Probes: measurements of a backend against float64 on the queries, keys and values that a model produces."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from vitmask.attention._compat import map_tensors
from vitmask.attention.call import Call, default_scale
from vitmask.attention.inspection import kernel_name
from vitmask.errors import AttentionError, WrongKernelError
from vitmask.numerics.attention_weights import attention_weights, mean_entropy
from vitmask.numerics.autocast import rounded_by_autocast
from vitmask.numerics.capture import Captured, Loss, capture_calls
from vitmask.numerics.faults import (
    Fault,
    wrong_dropout,
    wrong_gradient,
    wrong_side_output,
    wrong_softmax_axis,
)
from vitmask.numerics.judge import Judgement, Verdict, judge
from vitmask.numerics.mistakes import explain, explain_scale
from vitmask.numerics.oracle import live_rows, visible
from vitmask.numerics.precision import (
    HALF,
    dtype_name,
    float64_device,
    reseed,
    without_side_effects,
    without_tf32,
)
from vitmask.numerics.runner import Runner, detached, on_device, random_upstream
from vitmask.numerics.sharing import beside_references
from vitmask.numerics.stacks import innermost_calls

Measurement = dict[str, float | str | bool | None]  # one site's entry in a row of probes.jsonl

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
    with without_side_effects(next(model.parameters()).device):
        sites = capture_calls(model, forward, dtype, loss)
        runners = beside_references(
            (captured.runner, _on_its_device(captured)) for captured in sites.values()
        )
        # For a site whose inputs are not finite, an earlier layer is to blame.
        return {
            site: _measure(*_first_images(captured._replace(runner=runner)), compiler)
            for (site, captured), runner in zip(sites.items(), runners, strict=True)
            if all(tensor.isfinite().all() for tensor in captured.call[:3])
        }


def _on_its_device(captured: Captured) -> Call:
    return on_device(captured.call, float64_device(captured.runner.device))._replace(dropout_p=0.0)


def _measure(runner: Runner, call: Call, upstream: Tensor | None, compiler: str | None) -> Measurement:
    """Judge the arithmetic as it is in training, then the formula in true float32, and look for faults."""
    dropout_p, call = call.dropout_p, detached(on_device(call, float64_device(runner.device)))
    trained, trained_call = _as_in_training(runner, call)
    call, live, upstream = call._replace(dropout_p=0.0), live_rows(call), _normalised(upstream, call)
    arithmetic = judge(replace(trained, compiler=compiler), trained_call, upstream)
    with without_tf32():
        formula = arithmetic if _proves_formula(arithmetic) else _in_float32(trained, trained_call)
        is_whole = runner.backend.is_whole_module  # its scores are hidden behind its own projections
        if runner.yardstick == "softmax" and (formula or arithmetic).verdict == Verdict.WITHIN_BUDGET:
            weights: Tensor | None = arithmetic.oracle.softmax.weights
        else:
            dtype = torch.float32 if formula else call.value.dtype
            weights = attention_weights(runner.copy(dtype) if formula else runner, call.to(dtype))
        row: Measurement = {
            "kernel": _kernel(trained, trained_call),
            "dtype": dtype_name(call.value.dtype),
            "tokens": call.key.shape[-2],
            "scale": None if is_whole else call.softmax_scale() / default_scale(call.query),
            "dropout_p": dropout_p,
            "upstream": "random" if upstream is None else "real",
            **({} if runner.yardstick == "softmax" else {"judged_against": runner.yardstick}),
            "max_score": None if is_whole else max(map(_max_score, innermost_calls(runner, call))),
            "entropy": None if weights is None else mean_entropy(weights, live).mean().item(),
            **_errors(arithmetic, runner),
            **(
                {f"float32_{key}": value for key, value in _errors(formula, runner).items()}
                if formula
                else {}
            ),
        }
        fault = None
        if row["finite"]:
            row |= _gradient_figures(arithmetic, runner) | _cause(runner, call, formula, arithmetic)
            if operations := rounded_by_autocast(trained, arithmetic):
                row["rounded_by_autocast"] = operations
            if runner.yardstick != "softmax":
                fault = wrong_gradient(*runner.widest_copy(call), random_upstream(call) * live)
                fault = fault or wrong_softmax_axis(weights if runner.yardstick == "itself" else None)
            elif dropout_p:
                fault = _dropout_fault(trained, call, formula)
            if runner.backend.takes_context:
                fault = fault or wrong_side_output(*runner.widest_copy(call))
    return row | {"fault": fault.sentence if fault else None, "fault_kind": fault.kind if fault else None}


def _max_score(call: Call) -> float:
    """The largest magnitude of a score that the mask does not block."""
    call = on_device(call, float64_device(call.query.device)).with_repeated_heads()
    scores = call.query.double() @ call.key.double().mT * call.softmax_scale()
    return torch.where(visible(call), scores, 0).abs().max().item()


def _first_images(captured: Captured) -> Captured:
    """The capture cut down to the images that make up `TOKENS`, unless a context holds the whole batch."""
    runner, call, upstream = captured
    backend, images = runner.backend, -(-TOKENS // call.key.shape[-2])
    if call.query.ndim != 4 or len(call.query) <= images or backend.takes_context or backend.reference:
        return captured
    first = map_tensors(lambda tensor: tensor[:images] if tensor.ndim == 4 else tensor, call)
    return Captured(runner, first, None if upstream is None else upstream[:images])


def _as_in_training(runner: Runner, call: Call) -> tuple[Runner, Call]:
    """The backend in training mode and a dropout rate that takes its path, unless that makes it random."""
    trained, rate = runner, _DROPS_NOTHING if call.dropout_p and _takes_any_rate(runner, call) else 0.0
    if runner.backend.module is not None and runner.yardstick == "softmax":
        (trained := runner.copy()).backend.module.train()  # type: ignore[union-attr]
    if rate or trained is not runner:
        with torch.no_grad():
            first, second = (trained(call.cloned()._replace(dropout_p=rate)).nan_to_num() for _ in range(2))
        if not torch.equal(first, second):
            trained, rate = runner, 0.0
    return trained, call._replace(dropout_p=rate)


def _takes_any_rate(runner: Runner, call: Call) -> bool:
    """Whether a tiny rate of dropout runs the kernel that trains. cuDNN takes only multiples of 1/16."""
    try:
        return _kernel(runner, call._replace(dropout_p=_DROPS_NOTHING)) == _kernel(runner, call)
    except AttentionError:  # the kernel is pinned
        return False


def _normalised(upstream: Tensor | None, call: Call) -> Tensor | None:
    """The gradient scaled exactly to a usual size. None if it says nothing, as below a head of zeros."""
    if upstream is None:
        return None
    wide = upstream.to(call.query.device, torch.float32) * live_rows(call)
    if not 1e-30 < (peak := wide.abs().max().item()) < math.inf:
        return None
    return (wide * 2.0 ** (2 - math.frexp(peak)[1])).to(upstream.dtype).float()


def _proves_formula(found: Judgement) -> bool:
    """Whether training's own arithmetic met float32's budget, with a gradient at every token."""
    call, upstream = found.oracle.call, found.oracle.upstream
    is_sound = call.value.dtype == torch.float32 and found.verdict == Verdict.WITHIN_BUDGET
    return is_sound and bool((upstream.any(-1, keepdim=True) | ~live_rows(call)).all())


def _in_float32(runner: Runner, call: Call) -> Judgement | None:
    """The judgement in float32, or None for a kernel that takes only half precision."""
    try:
        return judge(runner.copy(torch.float32), call.to(torch.float32))
    except WrongKernelError:
        raise
    except Exception:
        return None


def _kernel(runner: Runner, call: Call) -> str:
    with torch.enable_grad():
        call = on_device(call, runner.device)
        call = call._replace(query=call.query.detach().requires_grad_()).cloned()
        return kernel_name(runner.backend, call, runner(call))


def _dropout_fault(runner: Runner, call: Call, formula: Judgement | None) -> Fault | None:
    rounds = formula is not None and formula.verdict == Verdict.COARSER_ROUNDING
    with suppress(Exception):  # it may fit no other shape than the model's
        reseed(runner.device)
        return wrong_dropout(runner, call.value, rounds=rounds)
    return None


def _errors(found: Judgement, runner: Runner) -> Measurement:
    (output, *gradients), used = found.deviations, found.worst.budget_used
    return {
        "output_error": output.error,
        "gradient_error": max(gradient.error for gradient in gradients),
        "budget_used": used,
        "worst": runner.describe(found.worst.part),
        "output_is_off": output.budget_used > 1,
        "finite": math.isfinite(used),
        **({"is_rounding": found.verdict == Verdict.COARSER_ROUNDING} if 1 < used < math.inf else {}),
    }


def _cause(runner: Runner, call: Call, *judgements: Judgement | None) -> Measurement:
    """The mistake behind another formula, or else behind an unusual scale, which a baseline may show up."""
    wrong = next((each for each in judgements if each and each.verdict == Verdict.OTHER_FORMULA), None)
    is_usual = math.isclose(call.softmax_scale(), default_scale(call.query), rel_tol=0.01)
    cause = explain(runner, wrong) if wrong else None if is_usual else explain_scale(call)
    return {"cause": str(cause)} if cause else {}


def _gradient_figures(found: Judgement, runner: Runner) -> Measurement:
    gradient = found.gradient_error()
    if not gradient.is_lost or found.oracle.call.value.dtype not in HALF:
        return {"gradient_bias": gradient.bias}
    better, its_error = found.better_backend(runner.device) or (None, None)
    lost: Measurement = {"lost": runner.describe(gradient.part), "lost_error": gradient.error}
    return {"gradient_bias": gradient.bias, **lost, "better": better, "better_error": its_error}
