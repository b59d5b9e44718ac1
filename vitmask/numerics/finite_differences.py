"""Whether a backward pass agrees with its own forward pass, by finite differences."""

import torch
from torch import Tensor

from vitmask.attention.adapter import Adapter
from vitmask.attention.call import Call
from vitmask.numerics.differentiate import INPUT, PARAMETER, Results, subject_of
from vitmask.numerics.oracle import norm

# No one step suits both a function that rounds to float32 inside and one with kinks, such as top-k.
_STEPS = (1e-6, 1e-4, 1e-3, 1e-2, 3e-2)
_TOLERANCE = 1e-3
_FLOOR = 1e-5  # of the output's size, for a gradient that is rightly zero


def wrong_gradient(backend: Adapter, call: Call, upstream: Tensor, results: Results) -> str | None:
    """A sentence on the first gradient in `results` that does not predict the measured slope, or None.

    `results` must come from this call with torch's seed at 0. Parameters are moved and put back.
    """
    generator, floor = torch.Generator().manual_seed(0), _FLOOR * norm(results["output"] * upstream)
    for part in list(results)[1:]:
        gradient = results[part].double()
        noise = torch.randn(gradient.shape, generator=generator, device="cpu").to(gradient)
        # Noise finds a gradient that points the wrong way. The gradient itself finds one of the wrong length.
        for direction in (noise, gradient / max(norm(gradient), 1e-30)):
            predicted, allowed = (gradient * direction).sum().item(), _TOLERANCE * norm(gradient) + floor
            slopes = (
                (
                    _loss(backend, call, upstream, part, step * direction)
                    - _loss(backend, call, upstream, part, -step * direction)
                )
                / (2 * step)
                for step in _STEPS
            )
            if not any(abs(slope - predicted) <= allowed for slope in slopes):
                cause = "the backward pass is wrong" if gradient.any() else "a path is detached"
                options = "".join(f" with {option}" for option in call.needed_options())
                return f"The {subject_of(part)}{options} disagrees with finite differences: {cause}."
    return None


@torch.no_grad()
def _loss(backend: Adapter, call: Call, upstream: Tensor, part: str, change: Tensor) -> float:
    """<output, upstream>, with `change` added to that part."""

    def changed(point: Tensor) -> Tensor:
        return (point + change).to(point.dtype)

    parameter = backend.parameters().get(part.removeprefix(PARAMETER)) if part.startswith(PARAMETER) else None
    if parameter is not None:
        original, parameter.data = parameter.data, changed(parameter.data)
    elif part == INPUT and backend.context is not None:
        backend = backend.in_context(backend.context.with_input(changed(backend.context.input)))
    else:
        field = "attn_mask" if part == "mask" else part
        call = call._replace(**{field: changed(getattr(call, field))})  # type: ignore[arg-type]
    torch.manual_seed(0)
    output = backend(call.cloned())
    if parameter is not None:
        parameter.data = original
    return (output.double() * upstream).sum().item()
