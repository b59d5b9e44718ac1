"""`Passes`: what a model's sites share in a forward pass, the losses they add, and the run's progress."""

import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from vitmask.attention._compat import (
    autograd_clock,
    autograd_clock_of_recomputed_pass,
    compiler_drops_side_effects,
    map_tensors,
)
from vitmask.attention.context import Context
from vitmask.errors import AttentionError

_FROZEN_PASSES_KEPT = 4
_OLD_COMPILER = (
    "Before torch 2.14, compiled checkpointing loses context.shared and context.add_loss. Upgrade torch, or "
    "turn off either the compiler or the checkpointing."
)
_COMPILED_IN_CHECKPOINT = (
    "Checkpointing recomputes a compiled part of the model, which cannot find the context.shared of its "
    "pass. Compile the whole model, as torch.compile(model), or turn the checkpointing off."
)


class _Pass:
    """One forward pass of the model. `is_whole` says that the model itself was called, not some part."""

    def __init__(self, is_whole: bool) -> None:
        self.is_whole = is_whole
        self.shared: dict[Any, Any] = {}
        self.losses: dict[str, Tensor] = {}
        self.sites: list[str] = []


class _Entrance:
    """What a site found in `context.shared`. Checkpointing's recomputation must find the same."""

    def __init__(self, shared: dict[Any, Any]) -> None:
        self.clock, self.shared = autograd_clock(), map_tensors(lambda tensor: tensor, shared)


class Passes:
    """The source of `context.shared`, `add_loss`, `step` and `progress`, for all sites of one model.

    A pass lasts for one call of the model. Where its parts are called directly, as by `forward_features`,
    one lasts until a site runs again.
    """

    def __init__(self, model: nn.Module) -> None:
        self.set_progress(0, 0.0, torch.device("cpu"))
        self.is_stateful = False  # some site has shared something or added a loss
        self._forget()
        model.register_forward_pre_hook(self._begin)
        model.register_forward_hook(self._end, always_call=True)

    def _forget(self) -> None:
        self.losses: dict[str, Tensor] = {}  # of the latest pass
        self.thread = 0  # that ran it
        self._running: dict[int, _Pass] = {}
        self._entrances: dict[str, list[weakref.ref[_Entrance]]] = defaultdict(list)
        self._frozen: dict[str, deque[_Entrance]] = {}  # of sites whose output has no graph to keep them

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model has made no pass, and a tensor with a graph could not be copied."""
        return {key: vars(self)[key] for key in ("step", "progress", "as_tensors", "is_stateful")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget()

    def set_progress(self, step: int, progress: float, device: torch.device) -> None:
        self.step, self.progress = step, progress
        # Compiled code reads these, since it would be compiled again for every number.
        self.as_tensors = torch.full((), step, device=device), torch.full((), progress, device=device)

    def run(self, context: Context, number: int, attend: Callable[[], Tensor]) -> Tensor:
        """Make `context` part of the running pass, and call the backend. A module numbers its calls."""
        is_compiling, site = torch.compiler.is_compiling(), f"{context.site.name}#{number}"
        context.is_live = True
        context.step, context.progress = self.as_tensors if is_compiling else (self.step, self.progress)  # type: ignore[assignment]
        if not is_compiling and (moment := autograd_clock_of_recomputed_pass()) is not None:
            context.shared = self._shared_at(site, moment)
            return attend()
        running = self._running.get(this_thread())
        if running is None or (site in running.sites and not running.is_whole):
            running = self._new_pass(is_whole=False)
        running.sites.append(site)
        context.shared, context.losses = running.shared, running.losses
        if is_compiling:
            return self._guarded(attend(), running)
        entrance, output = _Entrance(running.shared), attend()
        self.is_stateful |= bool(running.shared or running.losses)
        if torch.is_grad_enabled():
            if (node := getattr(output, "grad_fn", None)) is not None:
                node.metadata.setdefault("vitmask", []).append(entrance)  # so it lives as long as the graph
            else:
                self._frozen.setdefault(site, deque(maxlen=_FROZEN_PASSES_KEPT)).append(entrance)
            alive = [kept for kept in self._entrances[site] if kept() is not None]
            self._entrances[site] = [*alive, weakref.ref(entrance)]
        return output

    def _guarded(self, output: Tensor, running: _Pass) -> Tensor:
        """A compiled site's output, which raises when it is computed where the pass would be lost."""
        if running.shared or running.losses:
            self.is_stateful = True
            if torch.compiler.is_dynamo_compiling() and compiler_drops_side_effects():
                return output + _refuse(self.as_tensors[0], _OLD_COMPILER, False)
        if not running.is_whole and self.is_stateful:
            return output + _refuse(self.as_tensors[0], _COMPILED_IN_CHECKPOINT, True)
        return output

    def _shared_at(self, site: str, moment: int) -> dict[Any, Any]:
        for kept in reversed(self._entrances[site]):
            if (entrance := kept()) is not None and entrance.clock <= moment:
                return map_tensors(lambda tensor: tensor, entrance.shared)
        if self.is_stateful and torch.is_grad_enabled():
            raise AttentionError(
                "Reentrant checkpointing runs the first pass without a graph, so context.shared and "
                "context.add_loss would lose their gradients. Checkpoint with use_reentrant=False, and with "
                f"frozen sites make at most {_FROZEN_PASSES_KEPT} forward passes before a backward pass."
            )
        return {}

    def _new_pass(self, *, is_whole: bool) -> _Pass:
        self.thread = this_thread()
        self._running[self.thread] = running = _Pass(is_whole)
        self.losses = running.losses
        return running

    def _begin(self, model: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling() or autograd_clock_of_recomputed_pass() is None:
            self._new_pass(is_whole=True)

    def _end(self, model: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        self._running.pop(this_thread(), None)


@torch.library.custom_op("vitmask::refuse", mutates_args=())
def _refuse(like: Tensor, message: str, only_in_backward: bool) -> Tensor:
    """An error that compiled code raises when it runs, and otherwise a zero."""
    if not only_in_backward or autograd_clock_of_recomputed_pass() is not None:
        raise AttentionError(message)
    return torch.zeros_like(like)


_refuse.register_fake(lambda like, message, only_in_backward: torch.empty_like(like))


def this_thread() -> int:
    """A key for the running thread. The main one has 0, which compiled code, that cannot ask, takes too."""
    if torch.compiler.is_compiling() or threading.current_thread() is threading.main_thread():
        return 0
    return threading.get_ident()
