"""Probes: measurements of a backend against float64 on the queries, keys and values that a model produces."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from vitmask.attention.adapter import Adapter
from vitmask.attention.call import Call
from vitmask.attention.swap import observing
from vitmask.numerics.differentiate import differentiate, random_upstream
from vitmask.numerics.oracle import Oracle, visible, worst
from vitmask.numerics.precision import autocast_to, isolated

Measurement = dict[str, float | str | bool]


def probe(model: nn.Module, forward: Callable[[], object], dtype: torch.dtype) -> dict[str, Measurement]:
    """One measurement per attention site. `forward` runs the model on a few images.

    It is a pass of its own, in eval mode and with a forked random state, so training cannot feel it.
    """
    calls: dict[str, tuple[Adapter, Call]] = {}

    def capture(site: str, backend: Adapter, call: Call) -> Tensor:
        copies = [item.clone() if isinstance(item, Tensor) else item for item in call]
        calls[site] = backend, Call(*copies).as_autocast_sees_it()._replace(dropout_p=0.0)  # type: ignore[arg-type]
        return backend(call)

    device = next(model.parameters()).device
    modes = {module: module.training for module in model.modules()}
    with isolated(device):
        try:
            with torch.no_grad(), autocast_to(device, dtype), observing(model.eval(), capture):
                forward()
        finally:
            for module, training in modes.items():
                module.training = training
        return {
            site: _measure(backend, call, dtype)
            for site, (backend, call) in calls.items()
            if all(tensor.isfinite().all() for tensor in call[:3])  # else an earlier layer is to blame
        }


def _measure(backend: Adapter, call: Call, dtype: torch.dtype) -> Measurement:
    # What a fully masked row returns is a convention, not an error. A NaN there still counts.
    live = visible(call).any(-1, keepdim=True)
    upstream = random_upstream(call) * live
    oracle = Oracle(call, upstream)
    entropy = torch.special.entr(oracle.weights).sum(-1, keepdim=True)
    measurement: Measurement = {
        "max_score": oracle.scores.abs().max().item(),
        "entropy": (entropy.sum() / live.expand_as(entropy).sum()).item(),
    }

    def against_oracle(precision: torch.dtype) -> Measurement:
        def as_in_training(inputs: Call) -> Tensor:
            with autocast_to(call.query.device, precision):
                return backend(inputs)

        results = differentiate(as_in_training, call.to(precision), upstream)
        results["output"] = results["output"] * live
        output, *gradients = deviations = oracle.judge(results, precision)
        return {
            "output_error": output.error,
            "gradient_error": max(gradient.error for gradient in gradients),
            "budget_used": worst(deviations).budget_used,
            "worst": worst(deviations).subject,
            "finite": math.isfinite(worst(deviations).budget_used),
        }

    in_training = against_oracle(dtype)
    try:
        in_float32 = in_training if dtype == torch.float32 else against_oracle(torch.float32)
    except Exception:  # a kernel for half precision only; the verdict says that float32 is missing
        in_float32 = {}
    return measurement | in_training | {f"float32_{name}": value for name, value in in_float32.items()}
