"""One pass through a model, which keeps each site's backend, its call and the gradient of its output."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from vitmask.attention.adapter import Adapter
from vitmask.attention.call import Call
from vitmask.attention.observing import observing
from vitmask.attention.swap import attention_sites
from vitmask.numerics.precision import autocast_to, keeping_modes
from vitmask.numerics.runner import Runner, detached, isolated

Loss = Callable[[Any], Tensor | None]  # from the model's output

_FLOAT16_LOSS_SCALE = 256.0
# Where a model that was never swapped has its attention. It takes a pass to find out.
_STOCK_SITES: WeakKeyDictionary[nn.Module, list[str]] = WeakKeyDictionary()


class Captured(NamedTuple):
    """Copies of a site's backend and of its call, and the gradient of its output if there is one."""

    runner: Runner
    call: Call
    upstream: Tensor | None = None


def capture_calls(
    model: nn.Module, forward: Callable[[], Any], dtype: torch.dtype, loss: Loss | None = None
) -> dict[str, Captured]:
    """The call that each site makes in `forward`. The model and its gradients stay as they are.

    The pass is in eval mode, so that no statistics move. With a `loss`, the attention modules and their
    dropout layers stay in their own mode, so that they pass the dropout that they train with. A module's
    second call counts too, as "NAME#2", if it is computed in another way than the first.
    """
    captured: dict[str, Captured] = {}
    outputs: dict[str, Tensor] = {}

    ways: dict[str, list[Hashable]] = {}

    def capture(site: str, backend: Adapter, call: Call) -> Tensor:
        device, known = call.query.device, ways.setdefault(site, [])
        if (way := (getattr(backend.backend, "__self__", None), call.softmax_scale())) not in known:
            known.append(way)
        if (site := f"{site}#{known.index(way) + 1}".removesuffix("#1")) not in captured:
            runner = Runner(isolated(backend, device), device, torch.is_autocast_enabled(device.type))
            captured[site] = Captured(runner, detached(call).as_autocast_sees_it())
        outputs.setdefault(site, output := backend(call).clone())  # checkpointing calls again in backward
        return output.clone()

    device, modules = next(model.parameters()).device, dict(model.named_modules())
    swapped, training = attention_sites(model), {name for name in modules if modules[name].training and loss}
    with keeping_modes(model), observing(model, capture):
        model.eval()
        if training and not swapped and model not in _STOCK_SITES:
            with torch.no_grad(), autocast_to(device, dtype):
                forward()
            _STOCK_SITES[model] = list(ways)
            captured.clear()
            outputs.clear()
        for name in training.intersection(swapped or _STOCK_SITES.get(model, ())):
            modules[name].training = True
            for child, layer in modules[name].named_children():
                if isinstance(layer, nn.Dropout):
                    layer.training = f"{name}.{child}".lstrip(".") in training
        with torch.set_grad_enabled(loss is not None), autocast_to(device, dtype):
            output = forward()
            value = loss(output) if loss else None
        upstream = _gradients(value, outputs, dtype)
    return {site: found._replace(upstream=upstream.get(site)) for site, found in captured.items()}


def _gradients(loss: Tensor | None, outputs: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    outputs = {site: output for site, output in outputs.items() if output.requires_grad}
    if loss is not None and loss.requires_grad and outputs:
        scaled = loss * (_FLOAT16_LOSS_SCALE if dtype == torch.float16 else 1)
        with suppress(RuntimeError):  # reentrant checkpointing refuses autograd.grad
            gradients = torch.autograd.grad(scaled, list(outputs.values()), materialize_grads=True)
            return dict(zip(outputs, gradients, strict=True))
    return {}
