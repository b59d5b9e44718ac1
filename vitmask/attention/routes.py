"""`Route`: what a swapped module runs in place of its `forward`, to send its attention to a backend.

The module gets a subclass of its own class, under the same name, as with torch's `parametrize` and
`fully_shard`. A `forward` set on the instance would stay bound to the original in a shallow copy or a
DataParallel replica, and FX would pass it by.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.utils import parametrize

from vitmask.attention import _compat
from vitmask.attention.adapter import Adapter
from vitmask.attention.call import PAD_INSTEAD, Call
from vitmask.attention.context import LEAVE_OUT, Context, Site
from vitmask.attention.handwritten.arithmetic import Arithmetic
from vitmask.attention.handwritten.chains import Handwritten
from vitmask.attention.interceptor import Interceptor, NoWeights, softmax_weights
from vitmask.attention.passes import Passes
from vitmask.attention.sites import BACKEND
from vitmask.attention.tokens import TokenTracker
from vitmask.attention.whole_module import Shell
from vitmask.errors import AttentionError

Observer = Callable[[str, Adapter, Call], Tensor]  # gets the site's name, and runs the backend on the call

_ROUTE = "attention_route"  # the attribute of a swapped module that holds its `Route`
_NO_WEIGHTS = (
    "{} uses its attention weights after the product with the values, and a variant's weights are no plain "
    f"softmax. Do not ask the model for them, or {LEAVE_OUT}."
)


class Route:
    """One swapped module's way to its backend.

    The interceptor is entered here and not around the model, where checkpointing's recomputation would
    miss it.
    """

    site: Site
    backend: Adapter

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.patched_forward: Callable[..., Any] | None = None  # another library may have been here first
        self.shell: Shell | None = None  # only for a backend that is a whole module
        self.tracker: TokenTracker | None = None  # these two only where something asks for a context
        self.passes: Passes | None = None
        self.observer: Observer | None = None
        self.is_only_fused = False  # its code calls SDPA and has no softmax, so its products are left alone
        self.holds_sites = False  # other swapped modules lie inside, so it need make no call itself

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
        if isinstance(outer := _compat.current_function_mode(), _SiteInterceptor):
            if outer.route is self:  # another library's patch wraps this very route
                return self._stock_forward(*args, **kwargs)
            with _compat.outside_function_mode():  # the enclosing site would catch the backend's own calls
                return self._run(*args, **kwargs)
        if isinstance(self.module, nn.MultiheadAttention) and any(
            tensor.is_nested for tensor in _tensors(args, kwargs)
        ):
            raise AttentionError(f"A swapped nn.MultiheadAttention takes no nested tensors. {PAD_INSTEAD}")
        if self.shell is not None:
            return self.shell.result(self.attend(self.shell.call(args, kwargs), args, kwargs))
        interceptor = _SiteInterceptor(visit := _Visit(self, args, kwargs))
        with interceptor:
            forward = self._stock_forward if self.patched_forward is None else self.patched_forward
            output = forward(*args, **kwargs)
        has_missed = interceptor.handwritten.has_missed and not visit.has_called_sdpa
        if has_missed or (not visit.calls and not self.holds_sites):
            raise self.refusal(interceptor.handwritten.obstacle())
        return interceptor.handwritten.finish(output)

    def _stock_forward(self, *args: Any, **kwargs: Any) -> Any:
        own: Any = type(self.module)
        return getattr(own, "stock_forward", own.forward)(self.module, *args, **kwargs)

    def attend(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any], number: int = 0) -> Any:
        """Serve the module's attention call of that number, after the module was given these arguments."""
        if isinstance(call.query, Proxy):
            return self._record_in_graph(call, _tensors(args, kwargs)[:1])
        call, context = self.backend.with_plain_mask(call), self._context(call, args, kwargs)

        def run() -> Tensor:
            if self.observer is not None:
                return self.observer(self.site.name, self.backend.in_context(context), call)
            return self.backend(call, context)

        return run() if context is None or self.passes is None else self.passes.run(context, number, run)

    def weights(self, call: Call) -> Tensor | NoWeights:
        return NoWeights() if self.backend.variant else softmax_weights(call)

    def attend_in_graph(self, arguments: tuple[Any, ...], given: list[Any], backend: nn.Module | None) -> Any:
        """What an FX graph runs. It passes the backend's module, so as to hold its parameters."""
        return self.attend(Call(*arguments), tuple(given), {})

    def _record_in_graph(self, call: Call, given: list[Any]) -> Proxy:
        """One FX node in place of SDPA's. FX could not trace into a backend, which may look at shapes."""
        tracer = call.query.tracer  # type: ignore[attr-defined]
        path, module = next(
            (name, module)
            for name, module in tracer.root.named_modules()
            if module is self.module or vars(module).get(_ROUTE) is self  # a graph that is traced again
        )
        route = tracer.create_proxy("get_attr", f"{path}.{_ROUTE}".lstrip("."), (), {})
        arguments = route, tuple(call), given if self.tracker else [], getattr(module, BACKEND, None)
        name = "scaled_dot_product_attention"
        return tracer.create_proxy("call_method", "attend_in_graph", arguments, {}, name=name)

    def _context(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Context | None:
        if self.tracker is None:
            return None
        given = _tensors(args, kwargs)
        tokens, is_self_attention = given[0] if given else None, call.query.shape[-2] == call.key.shape[-2]
        if isinstance(self.module, nn.MultiheadAttention):
            inputs = dict(zip(("query", "key")[: len(args)], args[:2], strict=True)) | kwargs
            tokens, is_self_attention = inputs["query"], inputs["query"] is inputs["key"]
            if tokens.ndim == 2 or not self.module.batch_first:
                tokens = tokens[None] if tokens.ndim == 2 else tokens.transpose(0, 1)
        tokens = tokens if tokens is not None and tokens.ndim == 3 else None
        return self.tracker.context(self.site, tokens, call.key.shape, is_self_attention)

    def refusal(self, obstacle: str | None) -> AttentionError:
        """The error for a module whose attention cannot go to the backend, because of that operation."""
        cause = (
            "ran without calling SDPA, or weighing values by a softmax of query times key"
            if obstacle is None
            else f"is not plain softmax attention: between query times key and the values it has `{obstacle}`"
        )
        return AttentionError(
            f"{self.site.name or 'The model'} ({type(self.module).__name__}) {cause}, so "
            f"{self.backend.name}() cannot take its place. Train the model as it is with attention=stock, or "
            f"{LEAVE_OUT}."
        )


class _Visit:
    """One call of a swapped module: what it was given, and the attention calls that it has made."""

    def __init__(self, route: Route, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.route, self.args, self.kwargs = route, args, kwargs
        self.calls, self.has_called_sdpa = 0, False

    def fused(self, call: Call) -> Tensor:
        self.has_called_sdpa = True
        return self._to_route(call)

    def by_hand(self, call: Call, arithmetic: Arithmetic) -> Tensor:
        if not arithmetic.over_keys:
            raise self.route.refusal("a softmax over the queries")
        return self._to_route(call)

    def _to_route(self, call: Call) -> Tensor:
        self.calls += 1
        return self.route.attend(call, self.args, self.kwargs, self.calls - 1)


class _SiteInterceptor(Interceptor):
    """The interceptor of a visit. The visit does not refer back, since a cycle would keep its tensors."""

    def __init__(self, visit: _Visit) -> None:
        self.route = route = visit.route
        refusal = _NO_WEIGHTS.format(route.site.name or "The model") if route.backend.variant else None
        self.handwritten = Handwritten(visit.by_hand, route.site.known("heads"), refusal)
        super().__init__(visit.fused, None if route.is_only_fused else self.handwritten.run, route.weights)


def route_of(module: nn.Module) -> Route | None:
    """The module's own route, if it is swapped."""
    if (route := vars(module).get(_ROUTE)) is not None:
        route = vars(module)[_ROUTE] = route.for_module(module)
    return route


def routes_of(model: nn.Module) -> dict[str, Route]:
    """The routes of a model's swapped modules, by their names."""
    return {name: route for name, module in model.named_modules() if (route := route_of(module))}


def passes_of(model: nn.Module) -> list[Passes]:
    """The `Passes` in a model: one for each part of it that was swapped to a backend with a context."""
    return list(dict.fromkeys(route.passes for route in routes_of(model).values() if route.passes))


def add_route(module: nn.Module) -> Route:
    """Make the module run through its route, which is new unless it has one."""
    route = vars(module)[_ROUTE] = route_of(module) or Route(module)
    route.patched_forward = vars(module).pop("forward", route.patched_forward)
    own: Any = type(module)
    if hasattr(own, "stock_forward"):
        return route
    if parametrize.is_parametrized(module):  # its class must stay on top, to be taken off again
        own.__bases__ = (_swapped(own.__bases__[0]),)
    else:
        module.__class__ = _swapped(own)
    return route


@functools.cache
def _swapped(stock: Any) -> Any:
    class Swapped(stock):
        attention_route: Any = None  # an instance that is built from this class is a stock one

        def stock_forward(self, *args: Any, **kwargs: Any) -> Any:
            return stock.forward(self, *args, **kwargs)

        @functools.wraps(stock.forward)
        def forward(self, *args: Any, **kwargs: Any) -> Any:
            if self.attention_route is None:
                return self.stock_forward(*args, **kwargs)
            return self.attention_route.for_module(self)(*args, **kwargs)

        def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
            return _new, (stock,), self.__getstate__()

        def __prepare_scriptable__(self) -> NoReturn:
            raise AttentionError(
                "torch.jit.script cannot compile a model whose attention is swapped: it would read the "
                "stock attention's source. Use torch.export.export, torch.compile or torch.jit.trace."
            )

    for name in ("__name__", "__qualname__", "__module__", "__doc__"):
        setattr(Swapped, name, getattr(stock, name))
    return Swapped


def _new(stock: Any) -> nn.Module:
    return object.__new__(_swapped(stock))


def _tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    return [item for item in (*args, *kwargs.values()) if isinstance(item, (Tensor, Proxy))]
