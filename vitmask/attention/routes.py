"""`Route`: runs the `forward` of a swapped module, catches its SDPA call and hands it to the backend."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Proxy
from torch.overrides import TorchFunctionMode

from vitmask.attention import _compat
from vitmask.attention.adapter import Adapter
from vitmask.attention.call import PAD_INSTEAD, Call
from vitmask.attention.context import Context, Site
from vitmask.attention.multi_head import weights_of, without_weights
from vitmask.attention.parameters import BACKEND
from vitmask.attention.swapped_class import ROUTE, change_class
from vitmask.attention.tokens import TokenTracker
from vitmask.errors import AttentionError

Observer = Callable[[str, Adapter, Call], Tensor]

_SDPA = F.scaled_dot_product_attention
_MULTI_HEAD = F.multi_head_attention_forward


class Route:
    """What a swapped module runs in place of its `forward`.

    The mode is entered here and not around the model, where checkpointing's recomputation would miss it.
    """

    site: str
    backend: Adapter
    description: Site
    tracker: TokenTracker | None = None  # only where something asks for a context

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.patched_forward: Callable[..., Any] | None = None  # another library may have been here first
        self.observer: Observer | None = None
        self.is_inner = self.is_outer = False

    def for_module(self, module: nn.Module) -> "Route":
        """This route, or its twin for a shallow copy of the module, such as a replica of DataParallel."""
        if module is self.module:
            return self
        twin = copy.copy(self)
        twin.module, twin.backend = module, self.backend.with_module(getattr(module, BACKEND, None))
        return twin

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return _compat.call_with_side_effects(Route._run, self, *args, **kwargs)
        return self._run(*args, **kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        if self.patched_forward is not None and self._is_running():  # the patch wraps this very route
            return self._stock_forward(*args, **kwargs)
        if self.is_inner and isinstance(_compat.current_function_mode(), _Router):
            # The enclosing site would catch an SDPA call that the backend itself makes.
            with _compat.outside_function_mode():
                return self._run(*args, **kwargs)
        if isinstance(self.module, nn.MultiheadAttention) and any(
            t.is_nested for t in _tensors(args, kwargs)
        ):
            raise AttentionError(f"A swapped nn.MultiheadAttention takes no nested tensors. {PAD_INSTEAD}")
        router = _Router(self, args, kwargs)
        with router:
            forward = self._stock_forward if self.patched_forward is None else self.patched_forward
            output = forward(*args, **kwargs)
        if router.latest is None and not self.is_outer:
            raise AttentionError(self._unreached_message())
        return output

    def _is_running(self) -> bool:
        mode = _compat.current_function_mode()
        return isinstance(mode, _Router) and mode.route is self

    def _stock_forward(self, *args: Any, **kwargs: Any) -> Any:
        own: Any = type(self.module)
        return getattr(own, "stock_forward", own.forward)(self.module, *args, **kwargs)

    def attend(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Serve an SDPA call that the module makes after it was given these arguments."""
        if isinstance(call.query, Proxy):
            return self._record(call, _tensors(args, kwargs)[:1])
        call, context = self.backend.with_plain_mask(call), self.context(call, args, kwargs)
        if self.observer is not None:
            return self.observer(self.site, self.backend.in_context(context), call)
        return self.backend(call, context)

    def attend_in_graph(self, arguments: tuple[Any, ...], given: list[Any], backend: nn.Module | None) -> Any:
        """What an FX graph runs. It passes the backend's module, so as to hold its parameters."""
        return self.attend(Call(*arguments), tuple(given), {})

    def _record(self, call: Call, given: list[Any]) -> Proxy:
        """One node in place of SDPA's. FX could not trace into a backend, which may look at shapes."""
        tracer = call.query.tracer  # type: ignore[attr-defined]
        path, module = next(
            (name, module)
            for name, module in tracer.root.named_modules()
            if module is self.module or vars(module).get(ROUTE) is self  # a graph that is traced again
        )
        route = tracer.create_proxy("get_attr", f"{path}.{ROUTE}".lstrip("."), (), {})
        arguments = route, tuple(call), given if self.tracker else [], getattr(module, BACKEND, None)
        return tracer.create_proxy("call_method", "attend_in_graph", arguments, {}, name=_SDPA.__name__)

    def context(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Context | None:
        """For an SDPA call that the module makes after it was given these arguments."""
        if self.tracker is None:
            return None
        given = _tensors(args, kwargs)
        tokens, is_self_attention = given[0] if given else None, call.query.shape[-2] == call.key.shape[-2]
        if isinstance(self.module, nn.MultiheadAttention):
            inputs = dict(zip(("query", "key"), args, strict=False)) | kwargs
            tokens, is_self_attention = inputs["query"], inputs["query"] is inputs["key"]
            if tokens.ndim == 2 or not self.module.batch_first:
                tokens = tokens[None] if tokens.ndim == 2 else tokens.transpose(0, 1)
        tokens = tokens if tokens is not None and tokens.ndim == 3 else None
        return self.tracker.context(self.description, tokens, call.key.shape[-2], is_self_attention)

    def _unreached_message(self) -> str:
        if hasattr(self.module, "config"):
            remedy = 'Load a Hugging Face model with attn_implementation="sdpa", without output_attentions.'
        else:
            remedy = "Make it take its SDPA path, or leave it out with swap_attention(..., sites=[...])."
        return (
            f"{self.site or 'The model'} ({type(self.module).__name__}) ran without calling "
            f"scaled_dot_product_attention, so {self.backend.name}() was not used. {remedy}"
        )


def route_of(module: nn.Module) -> Route | None:
    """The module's own route, if it is swapped."""
    route = vars(module).get(ROUTE) or vars(module).get("forward")  # where earlier pickles have it
    if not isinstance(route, Route):
        return None
    vars(module)[ROUTE] = own = route.for_module(module)
    return own


def add_route(module: nn.Module) -> Route:
    """Make the module run through its route, which is new unless it has one."""
    route = vars(module)[ROUTE] = route_of(module) or Route(module)
    if (patched := vars(module).pop("forward", None)) is not None and not isinstance(patched, Route):
        route.patched_forward = patched
    change_class(module)
    return route


def _tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    return [item for item in (*args, *kwargs.values()) if isinstance(item, (Tensor, Proxy))]


class _Router(TorchFunctionMode):
    def __init__(self, route: Route, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.route, self.args, self.kwargs = route, args, kwargs
        self.latest: Call | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is _SDPA:
            self.latest = Call(*args, **kwargs)
            return self.route.attend(self.latest, self.args, self.kwargs)
        if func is _MULTI_HEAD:
            return self._multi_head(args, kwargs)
        if func is Tensor.unflatten:  # torch 2.9 cannot compile the method from inside a mode
            return torch.unflatten(*args, **kwargs)
        return func(*args, **kwargs)

    def _multi_head(self, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Tensor, Any]:
        with self:
            output, _ = _compat.multi_head_attention_body(*args, **without_weights(options))
        if self.latest is None or not options["need_weights"]:
            return output, None
        average, is_batched = options["average_attn_weights"], output.ndim == 3
        return output, weights_of(self.latest, self.route.backend, average=average, is_batched=is_batched)
