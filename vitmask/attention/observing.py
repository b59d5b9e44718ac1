"""`observing`: see every attention call of a model, swapped or not, as the probes and the NaN trace do."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from vitmask.attention import _compat
from vitmask.attention.adapter import Adapter
from vitmask.attention.backends.sdpa import sdpa
from vitmask.attention.call import Call
from vitmask.attention.handwritten.arithmetic import Arithmetic
from vitmask.attention.handwritten.chains import Handwritten
from vitmask.attention.interceptor import Interceptor
from vitmask.attention.routes import Observer, passes_of, routes_of


@contextmanager
def observing(model: nn.Module, observer: Observer, *, defers: bool = False) -> Iterator[None]:
    """While active, `observer(site, backend, call)` runs in place of each attention call of the model.

    In a model that was never swapped, the backend is torch's SDPA, or the model's own `Arithmetic`. With
    `defers`, its hand-written scores are `Deferred`, so that a hook can tell them from other tensors.
    """
    with ExitStack() as stack:
        for route in (routes := routes_of(model)).values():
            route.observer = observer
            stack.callback(setattr, route, "observer", None)
        for passes in passes_of(model):  # an observed pass is not the training loop's latest
            stack.callback(setattr, passes, "losses", passes.losses)
        if not routes:
            stack.enter_context(_StockInterceptor(model, observer, stack, defers))
        yield


class _StockInterceptor(Interceptor):
    """The interceptor around a model that was never swapped. Hooks tell it which module is running."""

    def __init__(self, model: nn.Module, observer: Observer, hooks: ExitStack, defers: bool) -> None:
        self.observer, self.handwritten = observer, Handwritten(self._by_hand, defers=defers)
        self.running = [("", False)]  # each module's name, and whether the mode was entered for it
        fused = Adapter(sdpa)
        super().__init__(lambda call: observer(self.running[-1][0], fused, call), self.handwritten.run)
        for name, module in model.named_modules():
            # torch's other layers hold no attention, and hooks on them would be a sixth of a small probe.
            is_torchs = type(module).__module__.startswith("torch.nn.")
            if isinstance(module, nn.MultiheadAttention) or not is_torchs:
                hooks.enter_context(module.register_forward_pre_hook(lambda *_, name=name: self._enter(name)))
                hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))

    def _by_hand(self, call: Call, arithmetic: Arithmetic) -> Tensor:
        return self.observer(self.running[-1][0], Adapter(arithmetic.handwritten), call)

    def _enter(self, name: str) -> None:
        # Checkpointing recomputes inside `backward`, for which torch turns every function mode off.
        self.running.append((name, is_off := _compat.current_function_mode() is None))
        self.handwritten.with_grad = torch.is_grad_enabled()
        if is_off:
            self.__enter__()

    def _leave(self, *hook: Any) -> None:
        if self.running.pop()[1]:
            self.__exit__(None, None, None)
