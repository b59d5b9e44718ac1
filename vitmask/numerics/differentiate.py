"""Run a backend forward and backward on one call, and collect the results."""

from collections.abc import Callable

import torch
from torch import Tensor

from vitmask.attention.adapter import Adapter
from vitmask.attention.call import Call
from vitmask.attention.context import LEAVE_OUT
from vitmask.errors import AttentionError, VitmaskError
from vitmask.numerics.precision import reseed
from vitmask.numerics.subject import device_of
from vitmask.targets import place_of

# "output", then the gradients: "query", "key", "value", and perhaps "mask", INPUT and each parameter's.
Results = dict[str, Tensor]
INPUT, PARAMETER = "context.input", "parameter "


def differentiate(
    backend: Callable[[Call], Tensor],
    call: Call,
    upstream: Tensor,
    lay_out: Callable[[Tensor], Tensor] = torch.clone,
) -> Results:
    """Run a backend forward and backward on copies of the inputs. A missing gradient counts as zero."""
    leaves = {name: getattr(call, name).detach().requires_grad_() for name in ("query", "key", "value")}
    mask = call.attn_mask
    if mask is not None and mask.requires_grad:
        leaves["mask"] = mask = mask.detach().requires_grad_()
    if isinstance(backend, Adapter):
        backend = backend.for_call(call)
        leaves |= {PARAMETER + name: parameter for name, parameter in backend.parameters().items()}
        if backend.takes_context and backend.context and backend.context.given_input is not None:
            leaves[INPUT] = backend.context.given_input.detach().requires_grad_()
            backend = backend.in_context(backend.context.with_input(leaves[INPUT]))
    with torch.enable_grad():
        query, key, value = (lay_out(leaves[name]) for name in ("query", "key", "value"))
        mask = None if mask is None else mask.clone()
        output = backend(call._replace(query=query, key=key, value=value, attn_mask=mask))
    require_shape(output, upstream.shape)
    grads = [torch.zeros_like(leaf) for leaf in leaves.values()]
    if output.requires_grad:
        upstream = lay_out(upstream.to(output.dtype))
        grads = list(torch.autograd.grad(output, list(leaves.values()), upstream, materialize_grads=True))
    grads = [grad.to(output.device) for grad in grads]
    return {"output": output.detach(), **dict(zip(leaves, grads, strict=True))}


def run_seeded(
    backend: Adapter,
    call: Call,
    upstream: Tensor | None = None,
    lay_out: Callable[[Tensor], Tensor] = torch.clone,
) -> Results:
    """As `differentiate`, with the same random numbers each time."""
    reseed(device_of(backend, call))
    return differentiate(backend, call, random_upstream(call) if upstream is None else upstream, lay_out)


def subject_of(part: str) -> str:
    """How a key of Results reads after "the"."""
    if part.startswith(PARAMETER):
        return f"gradient of the {part}"
    return part if part == "output" else f"{part} gradient"


def first_call(site: str, backend: Adapter, call: Call) -> Tensor:
    """`backend(call)`, with a mistake in the user's code turned into a few lines that name it."""
    try:
        output = backend(call)
        require_shape(output, torch.Size([*call.query.shape[:-1], call.value.shape[-1]]))
    except (VitmaskError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        what = str(error) if isinstance(error, WrongShapeError) else f"{type(error).__name__}: {error}"
        is_square = call.query.shape[-2] == call.key.shape[-2]
        raise AttentionError(
            f"{backend.name}() does not fit {site}{place_of(error)}. {what}\nIt was given query "
            f"{tuple(call.query.shape)} and key {tuple(call.key.shape)}, as (batch, heads, tokens, width). "
            + ("Fix it there." if is_square else f"That site pools or cross-attends: fix it, or {LEAVE_OUT}.")
        ) from error
    return output


class WrongShapeError(Exception):
    """The backend returned something other than a tensor of the output's shape."""


def require_shape(output: object, shape: torch.Size) -> None:
    if not isinstance(output, Tensor):
        raise WrongShapeError(f"It returns a {type(output).__name__}. Return the output tensor alone.")
    if output.shape != shape:
        swapped = output.ndim == 4 and output.transpose(1, 2).shape == shape
        raise WrongShapeError(
            f"It returns shape {tuple(output.shape)} in place of {tuple(shape)}"
            + (": the head and token axes are swapped." if swapped else ".")
        )


def random_upstream(call: Call, seed: int = 0) -> Tensor:
    """An upstream gradient whose values every dtype holds exactly."""
    batch = torch.broadcast_shapes(*(tensor.shape[:-2] for tensor in call.with_repeated_heads()[:3]))
    shape = (*batch, call.query.shape[-2], call.value.shape[-1])
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    return noise.bfloat16().half().to(call.query.device, torch.float32)
