"""Catch the attention calls that a model makes, and the gradients that come back to them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vitmask.attention._compat import multi_head_attention_body
from vitmask.attention.adapter import Adapter
from vitmask.attention.backends.sdpa import sdpa
from vitmask.attention.call import Call
from vitmask.attention.routes import Observer
from vitmask.attention.swap import attention_sites, observing
from vitmask.numerics.precision import autocast_to

Loss = Callable[[Any], Tensor | None]  # from the model's output
_FLOAT16_LOSS_SCALE = 256.0
# Where a model that was never swapped calls SDPA. It takes a pass to find out.
_SDPA_SITES: WeakKeyDictionary[nn.Module, list[str]] = WeakKeyDictionary()


class Captured(NamedTuple):
    """Copies of a site's backend and of its call."""

    backend: Adapter
    call: Call
    autocast: bool  # whether that was on
    upstream: Tensor | None = None  # the gradient of its output, where there is one


def capture_calls(
    model: nn.Module, forward: Callable[[], Any], dtype: torch.dtype, loss: Loss | None = None
) -> dict[str, Captured]:
    """What each site is given in `forward`. The model and its gradients stay as they are.

    The pass is in eval mode, so that no statistics move. With a `loss`, the attention modules alone stay in
    their own mode, so that they pass the dropout that they train with.
    """
    calls: dict[str, tuple[Captured, Tensor]] = {}

    def capture(site: str, backend: Adapter, call: Call) -> Tensor:
        autocast = torch.is_autocast_enabled(call.query.device.type)
        copies = Captured(backend.isolated_copy(), _detached(call).as_autocast_sees_it(), autocast)
        output = backend(call).clone()
        calls.setdefault(site, (copies, output))  # checkpointing makes the call again in backward
        return output.clone()

    device, modules = next(model.parameters()).device, dict(model.named_modules())
    swapped = attention_sites(model)
    with keeping_modes(model), intercepting(model, capture):
        training = {name for name, module in modules.items() if module.training and loss}
        model.eval()
        if training and not swapped and model not in _SDPA_SITES:
            with torch.no_grad(), autocast_to(device, dtype):
                forward()
            _SDPA_SITES[model] = list(calls)
            calls.clear()
        for name in training.intersection(swapped or _SDPA_SITES.get(model, ())):
            modules[name].training = True
        with torch.set_grad_enabled(loss is not None), autocast_to(device, dtype):
            output = forward()
            value = loss(output) if loss else None
        upstream = _gradients(value, {site: output for site, (_, output) in calls.items()}, dtype)
    return {site: copies._replace(upstream=upstream.get(site)) for site, (copies, _) in calls.items()}


@contextmanager
def keeping_modes(model: nn.Module) -> Iterator[None]:
    """A block after which each module is in training or eval mode as before."""
    modes = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def intercepting(model: nn.Module, observer: Observer) -> AbstractContextManager[Any]:
    """As `observing`, and for a model that was never swapped too: its backend is torch's SDPA."""
    return observing(model, observer) if attention_sites(model) else _intercepting_sdpa(model, observer)


@contextmanager
def _intercepting_sdpa(model: nn.Module, observer: Observer) -> Iterator[None]:
    mode = _SdpaMode(observer)
    with ExitStack() as stack:
        for name, module in model.named_modules():
            is_torchs = type(module).__module__.startswith("torch.nn.modules")
            if is_torchs and not isinstance(module, nn.MultiheadAttention):
                continue  # it calls no SDPA itself, and hooks on them all would be a sixth of a small probe
            enter = module.register_forward_pre_hook(lambda *_, name=name: mode.running.append(name))
            leave = module.register_forward_hook(mode.leave, always_call=True)
            stack.enter_context(enter)
            stack.enter_context(leave)
        with mode:
            yield


class _SdpaMode(TorchFunctionMode):
    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self.observer, self.backend = observer, Adapter(sdpa)
        self.running = [""]  # the modules whose forward has not returned yet

    def leave(self, *hook: Any) -> None:
        self.running.pop()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.scaled_dot_product_attention:
            return self.observer(self.running[-1], self.backend, Call(*args, **(kwargs or {})))
        if func is F.multi_head_attention_forward:
            with self:
                return multi_head_attention_body(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _detached(call: Call) -> Call:
    """A copy outside the graph. A learned bias still asks for its gradient, which can change the kernel."""
    with torch.no_grad():
        copy = call.cloned()
    if copy.attn_mask is not None and call.attn_mask is not None:
        copy.attn_mask.requires_grad_(call.attn_mask.requires_grad)
    return copy


def _gradients(loss: Tensor | None, outputs: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    outputs = {site: output for site, output in outputs.items() if output.requires_grad}
    if loss is not None and loss.requires_grad and outputs:
        scaled = loss * (_FLOAT16_LOSS_SCALE if dtype == torch.float16 else 1)
        with suppress(RuntimeError):  # reentrant checkpointing refuses autograd.grad
            gradients = torch.autograd.grad(scaled, list(outputs.values()), materialize_grads=True)
            return dict(zip(outputs, gradients, strict=True))
    return {}
