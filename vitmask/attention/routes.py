"""`Route`: the `forward` of a swapped module, which catches its SDPA call and hands it to the backend."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vitmask.attention import _compat
from vitmask.attention.adapter import Adapter
from vitmask.attention.call import Call
from vitmask.attention.context import Context, Site
from vitmask.attention.tokens import TokenTracker
from vitmask.errors import AttentionError

Observer = Callable[[str, Adapter, Call], Tensor]

_SDPA = F.scaled_dot_product_attention
_MULTI_HEAD = F.multi_head_attention_forward


class Route:
    """The `forward` of a swapped module. An object, not a closure, so that it copies and pickles.

    The mode is entered here and not around the model, where checkpointing's recomputation would miss it.
    """

    site: str
    backend: Adapter
    description: Site
    tracker: TokenTracker | None = None  # only where something asks for a context

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.patched_forward = vars(module).get("forward")  # another library may have been here first
        self.observer: Observer | None = None
        self.is_inner = self.is_outer = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return _compat.call_with_side_effects(Route._run, self, *args, **kwargs)
        return self._run(*args, **kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_inner and isinstance(_compat.current_function_mode(), _Router):
            # The enclosing site would catch an SDPA call that the backend itself makes.
            with _compat.outside_function_mode():
                return self._run(*args, **kwargs)
        router = _Router(self, args, kwargs)
        with router:
            if self.patched_forward is None:
                output = type(self.module).forward(self.module, *args, **kwargs)
            else:
                output = self.patched_forward(*args, **kwargs)
        if not router.reached and not self.is_outer:
            raise AttentionError(self._unreached_message())
        return output

    def context(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Context | None:
        """For an SDPA call that the module makes after it was given these arguments."""
        if self.tracker is None:
            return None
        given = [item for item in (*args, *kwargs.values()) if isinstance(item, Tensor)]
        tokens, keys = given[0] if given else None, call.key.shape[-2]
        is_self_attention = call.query.shape[-2] == keys
        if isinstance(self.module, nn.MultiheadAttention):
            inputs = dict(zip(("query", "key"), args, strict=False)) | kwargs
            tokens, is_self_attention = inputs["query"], inputs["query"] is inputs["key"]
            if tokens.ndim == 2 or not self.module.batch_first:
                tokens = tokens[None] if tokens.ndim == 2 else tokens.transpose(0, 1)
        tokens = tokens if tokens is not None and tokens.ndim == 3 else None
        return self.tracker.context(self.description, tokens, keys, is_self_attention)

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
    def __init__(self, route: Route, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.route, self.args, self.kwargs = route, args, kwargs
        self.reached = False

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is _SDPA:
            self.reached = True
            route, call = self.route, Call(*args, **kwargs)
            context = route.context(call, self.args, self.kwargs)
            if route.observer is not None:
                return route.observer(route.site, route.backend.in_context(context), call)
            return route.backend(call, context)
        if func is _MULTI_HEAD:
            with self:
                return _compat.multi_head_attention_body(*args, **kwargs)
        if func is Tensor.unflatten:  # torch 2.9 cannot compile the method from inside a mode
            return torch.unflatten(*args, **kwargs)
        return func(*args, **kwargs)
