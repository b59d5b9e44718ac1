"""Run a backend forward and backward on one call, and collect the results."""

from collections.abc import Callable

import torch
from torch import Tensor

from vitmask.attention.call import Call

Results = dict[str, Tensor]  # "output", then the gradients "query", "key", "value" and perhaps "mask"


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
    with torch.enable_grad():
        query, key, value = (lay_out(leaves[name]) for name in ("query", "key", "value"))
        mask = None if mask is None else mask.clone()
        output = backend(call._replace(query=query, key=key, value=value, attn_mask=mask))
    require_shape(output, upstream.shape)
    grads = [torch.zeros_like(leaf) for leaf in leaves.values()]
    if output.requires_grad:
        upstream = lay_out(upstream.to(output.dtype))
        grads = list(torch.autograd.grad(output, list(leaves.values()), upstream, materialize_grads=True))
    return {"output": output.detach(), **dict(zip(leaves, grads, strict=True))}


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
