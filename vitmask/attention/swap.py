"""`swap_attention`: send a model's SDPA calls to a backend, without touching any other model."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vitmask.attention import _compat
from vitmask.attention.adapter import Adapter
from vitmask.attention.call import Backend, Call
from vitmask.attention.sites import contains, find_sites
from vitmask.errors import AttentionError

Model = TypeVar("Model", bound=nn.Module)
Observer = Callable[[str, Adapter, Call], Tensor]

_SDPA = F.scaled_dot_product_attention
_MULTI_HEAD = F.multi_head_attention_forward


def swap_attention(model: Model, fn: Backend, *, sites: Iterable[str] | None = None) -> Model:
    """Make every attention site of `model` call `fn`. Works in place and returns the model.

    Args:
        model: Any module whose attention calls torch's `scaled_dot_product_attention`.
        fn: The backend, which is called like that function.
        sites: The modules to swap, named as in `named_modules()`. By default they are found.
    """
    backend = Adapter(fn)
    names = find_sites(model) if sites is None else list(sites)
    modules = dict(model.named_modules())
    if not names or any(name not in modules for name in names):
        raise AttentionError(f"sites={names} must list one or more names from model.named_modules().")
    for name in names:
        module = modules[name]
        if not isinstance(module.forward, _RoutedForward):
            module.forward = _RoutedForward(module)
            _leave_shortcuts(module)
        module.forward.site, module.forward.backend = name, backend

    routes = _routes(model)
    for name, route in routes.items():
        route.is_inner = any(contains(other, name) for other in routes if other != name)
        route.is_outer = any(contains(name, other) for other in routes if other != name)
    for name, module in modules.items():
        if isinstance(module, nn.TransformerEncoder) and any(contains(name, site) for site in names):
            module.use_nested_tensor = False  # in eval, it would hand nested tensors to a fused layer
    return model


def attention_sites(model: nn.Module) -> list[str]:
    """The names of the modules in `model` whose attention has been swapped."""
    return list(_routes(model))


@contextmanager
def observing(model: nn.Module, observer: Observer) -> Iterator[None]:
    """While active, `observer(site, backend, call)` runs in place of each `backend(call)`."""
    routes = _routes(model).values()
    for route in routes:
        route.observer = observer
    try:
        yield
    finally:
        for route in routes:
            route.observer = None


def _routes(model: nn.Module) -> dict[str, "_RoutedForward"]:
    forwards = {name: module.forward for name, module in model.named_modules()}
    return {name: forward for name, forward in forwards.items() if isinstance(forward, _RoutedForward)}


def _leave_shortcuts(module: nn.Module) -> None:
    """Turn off the paths on which a module would not call SDPA."""
    if hasattr(module, "fused_attn"):  # timm
        vars(module)["fused_attn"] = True
    if isinstance(module, nn.MultiheadAttention):
        # In eval, TransformerEncoderLayer runs one fused kernel unless some submodule has a hook.
        module.register_forward_pre_hook(_do_nothing)


def _do_nothing(module: nn.Module, args: tuple[Any, ...]) -> None:
    return None


class _RoutedForward:
    """The `forward` of a swapped module. An object, not a closure, so that it copies and pickles.

    The mode is entered here and not around the model, where checkpointing's recomputation would miss it.
    """

    site: str
    backend: Adapter

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.patched_forward = vars(module).get("forward")  # another library may have been here first
        self.observer: Observer | None = None
        self.is_inner = self.is_outer = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return _compat.call_with_side_effects(_RoutedForward._run, self, *args, **kwargs)
        return self._run(*args, **kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_inner and isinstance(_compat.current_function_mode(), _Router):
            # The enclosing site would catch an SDPA call that the backend itself makes.
            with _compat.outside_function_mode():
                return self._run(*args, **kwargs)
        router = _Router(self)
        with router:
            if self.patched_forward is None:
                output = type(self.module).forward(self.module, *args, **kwargs)
            else:
                output = self.patched_forward(*args, **kwargs)
        if not router.reached and not self.is_outer:
            raise AttentionError(self._unreached_message())
        return output

    def _unreached_message(self) -> str:
        if isinstance(self.module, nn.MultiheadAttention):
            remedy = "Call it with need_weights=False: its default, True, computes attention by hand."
        elif hasattr(self.module, "config"):
            remedy = 'Load a Hugging Face model with attn_implementation="sdpa", without output_attentions.'
        else:
            remedy = "Make it take its SDPA path, or leave it out with swap_attention(..., sites=[...])."
        return (
            f"{self.site or 'The model'} ({type(self.module).__name__}) ran without calling "
            f"scaled_dot_product_attention, so {self.backend.name}() was not used. {remedy}"
        )


class _Router(TorchFunctionMode):
    def __init__(self, route: _RoutedForward) -> None:
        super().__init__()
        self.route = route
        self.reached = False

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is _SDPA:
            self.reached = True
            route, call = self.route, Call(*args, **kwargs)
            if route.observer is not None:
                return route.observer(route.site, route.backend, call)
            return route.backend(call)
        if func is _MULTI_HEAD:
            with self:
                return _compat.multi_head_attention_body(*args, **kwargs)
        if func is Tensor.unflatten:  # torch 2.9 cannot compile the method from inside a mode
            return torch.unflatten(*args, **kwargs)
        return func(*args, **kwargs)
