"""Whether a backward pass agrees with its own forward pass, by finite differences."""

import torch
from torch import Tensor

from vitmask.attention.adapter import Adapter
from vitmask.attention.call import Call
from vitmask.numerics.differentiate import INPUT, PARAMETER, run_seeded, subject_of
from vitmask.numerics.oracle import norm
from vitmask.numerics.precision import reseed
from vitmask.numerics.subject import device_of

# No one step suits both a function that rounds to float32 inside and one with kinks, such as top-k.
_STEPS = (1e-6, 1e-4, 1e-3, 1e-2, 3e-2)
_TOLERANCE = 1e-3
_FLOOR = 1e-5  # of the output's size, for a gradient that is rightly zero
_COARSE_TOLERANCE, _COARSE_FLOOR = 2e-2, 0.3  # the same for a function that rounds to half precision inside


def wrong_gradient(backend: Adapter, call: Call, upstream: Tensor) -> str | None:
    """A sentence on the first gradient that does not predict the measured slope, or None.

    Parameters are moved and put back.
    """
    results = run_seeded(backend, call, upstream)
    generator, floor = torch.Generator().manual_seed(0), _FLOOR * norm(results["output"] * upstream)

    def predicts(part: str, direction: Tensor, allowed: float) -> bool:
        def loss(step: float) -> float:
            return (_output(backend, call, part, step * direction) * upstream).sum().item()

        predicted = (results[part] * direction).sum().item()
        return any(abs((loss(step) - loss(-step)) / (2 * step) - predicted) <= allowed for step in _STEPS)

    for part in list(results)[1:]:
        gradient = results[part].double()
        noise = torch.randn(gradient.shape, generator=generator, device="cpu").to(gradient)
        along, allowed = gradient / max(norm(gradient), 1e-30), _TOLERANCE * norm(gradient) + floor
        # Noise finds a gradient that points the wrong way. The gradient itself finds one of the wrong length.
        if predicts(part, noise, allowed) and predicts(part, along, allowed):
            continue
        if _rounds_coarsely(backend, call):  # its slopes are noisy, and only long steps show them
            length, blur = gradient.numel() ** 0.5, _COARSE_FLOOR * norm(results["output"] * upstream)
            allowed = _COARSE_TOLERANCE * norm(gradient) * length + blur
            if predicts(part, noise, allowed) and predicts(part, along * length, allowed):
                continue
        cause = "the backward pass is wrong" if gradient.any() else "a path is detached"
        options = "".join(f" with {option}" for option in call.needed_options())
        return f"The {subject_of(part)}{options} disagrees with finite differences: {cause}."
    return None


def _rounds_coarsely(backend: Adapter, call: Call) -> bool:
    """Whether it computes in TF32 or half precision: most of its outputs are then not smooth up close."""
    noise = torch.randn(call.value.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    change = call.value.detach() * noise.to(call.value)
    before, here, after = (_output(backend, call, "value", step * change) for step in (-1e-4, 0, 1e-4))
    is_rough = (after + before - 2 * here).abs() >= 0.1 * (after - before).abs()
    return bool(is_rough[here != 0].float().mean() > 0.5)


@torch.no_grad()
def _output(backend: Adapter, call: Call, part: str, change: Tensor) -> Tensor:
    """In float64, with `change` added to that part."""

    def changed(point: Tensor) -> Tensor:
        return (point.to(change.device) + change).to(point)

    parameter = backend.parameters().get(part.removeprefix(PARAMETER)) if part.startswith(PARAMETER) else None
    if parameter is not None:
        original, parameter.data = parameter.data, changed(parameter.data)
    elif part == INPUT and backend.context is not None:
        backend = backend.in_context(backend.context.with_input(changed(backend.context.input)))
    else:
        field = "attn_mask" if part == "mask" else part
        call = call._replace(**{field: changed(getattr(call, field))})  # type: ignore[arg-type]
    reseed(device_of(backend, call))
    output = backend(call.cloned())
    if parameter is not None:
        parameter.data = original
    return output.double()
