"""`Adapter`: calls a backend with those of SDPA's arguments that it takes, and with its context."""

import copy
import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from vitmask.attention.backends.masked_safe.function import masked_safe
from vitmask.attention.call import OPTIONS, PAD_INSTEAD, Backend, Call
from vitmask.attention.context import Context, Site
from vitmask.attention.passes import this_thread
from vitmask.errors import AttentionError, UnsupportedArgumentError, VitmaskError
from vitmask.targets import place_of

# For each thread, the context of the wrapping backend that is running, which its `inner` passes on.
_CONTEXTS: dict[int, Context | None] = {}


def unwrapped(backend: Backend) -> Any:
    """The function, class or module inside any functools.partial."""
    return unwrapped(backend.func) if isinstance(backend, functools.partial) else backend


def name_of(backend: Backend) -> str:
    return getattr(inner := unwrapped(backend), "__name__", type(inner).__name__)


def is_class(backend: Backend) -> bool:
    return inspect.isclass(unwrapped(backend))


def signature_of(backend: Backend) -> inspect.Signature:
    """The signature of a function, a class's constructor or a module's `forward`, less what is bound."""
    if isinstance(backend, functools.partial) and isinstance(backend.func, nn.Module):
        backend = functools.partial(backend.func.forward, *backend.args, **backend.keywords)
    return inspect.signature(backend.forward if isinstance(backend, nn.Module) else backend)


def can_wrap(backend: Backend) -> bool:
    """Whether it is a class that takes another backend as `inner`."""
    return is_class(backend) and "inner" in signature_of(backend).parameters


def is_whole_module(backend: Backend) -> bool:
    return getattr(unwrapped(backend), "whole_module", None) is True


def is_variant(backend: Backend) -> bool:
    """Whether it, or a backend that it wraps, is meant to differ from softmax attention."""
    if getattr(unwrapped(backend), "variant", None) is True or is_whole_module(backend):
        return True
    inner = getattr(backend, "keywords", {}).get("inner")
    return callable(inner) and is_variant(inner)


def built_for(site: Site, backend: Backend) -> Backend:
    """An instance for that site if the backend is a class, and otherwise the backend itself."""
    if not is_class(backend):
        return backend
    name, has_init = (
        name_of(backend),
        unwrapped(backend).__init__ not in (nn.Module.__init__, object.__init__),
    )
    first = next(iter(signature_of(backend).parameters.values()), None) if has_init else None
    if has_init and (first is None or (first.name != "site" and first.default is not first.empty)):
        raise AttentionError(
            f"{name} is built once for each attention site, so its __init__ must take that first: "
            "def __init__(self, site, ...). To share one between all sites, give an instance."
        )
    inner = _inner_for(site, backend) if can_wrap(backend) else {}
    try:
        return backend(site, **inner) if has_init else backend()  # type: ignore[return-value]
    except VitmaskError:
        raise
    except Exception as error:
        raise AttentionError(
            f"Building {name} for {site.name or 'the model'} failed{place_of(error)}: "
            f"{type(error).__name__}: {error}\nIt is called as {name}(site), with {site}. Any other argument "
            "needs a default, or a key under `attention.`."
        ) from error


def _inner_for(site: Site, backend: Backend) -> dict[str, Backend]:
    inner = getattr(backend, "keywords", {}).get("inner", masked_safe)
    if inner is masked_safe or not callable(inner):
        return {"inner": inner}
    if is_whole_module(inner):
        raise AttentionError(
            f"{name_of(inner)} is a whole module, so {name_of(backend)} cannot wrap it. Put it first."
        )
    return {"inner": Inner(Adapter(built_for(site, inner)))}


class Inner(nn.Module):
    """A wrapped backend as its wrapper gets it: called like SDPA, with the wrapper's context passed on."""

    def __init__(self, adapter: "Adapter") -> None:
        super().__init__()
        self.adapter, self.backend = adapter, adapter.module

    def forward(self, *args: Any, context: Context | None = None, **kwargs: Any) -> Tensor:
        context = context or _CONTEXTS.get(this_thread())
        return self.adapter.with_module(self.backend)(Call(*args, **kwargs), context)


class Adapter:
    """A caller for a backend that may take only some of SDPA's arguments. It never drops a needed one.

    Args:
        backend: A function or a module; a class must have been built.
        variant: It is meant to differ from softmax attention. A backend may also say so by `variant = True`.
        reference: What defines the right result, in place of softmax attention.
    """

    variant: bool
    takes_context: bool

    def __init__(self, backend: Backend, *, variant: bool = False, reference: Backend | None = None) -> None:
        if not callable(backend):
            raise AttentionError(
                f"An attention backend is a function called like torch's SDPA, but got {backend!r}. "
                "Pass the function itself, such as vitmask.attention.masked_safe."
            )
        self.backend, self.name, self.reference = backend, name_of(backend), reference
        self.context: Context | None = None  # see `in_context`
        modules = () if self.module is None else self.module.modules()
        wrapped = [module.adapter for module in modules if isinstance(module, Inner)]
        self.is_whole_module = is_whole_module(backend)
        self.variant = (
            variant or reference is not None or is_variant(backend) or any(a.variant for a in wrapped)
        )
        self.named, self.takes_any = _accepted_options(backend)
        # What the user bound with functools.partial must not be overwritten by the model's defaults.
        self.bound = tuple(getattr(backend, "keywords", ()))
        self.names_context = "context" in self.named and "context" not in self.bound
        self.passes_context_on = any(adapter.takes_context for adapter in wrapped)
        self.takes_context = self.names_context or self.passes_context_on

    @property
    def module(self) -> nn.Module | None:
        """The module that holds the backend's parameters, if it has one."""
        inner = unwrapped(self.backend)
        inner = getattr(inner, "__self__", inner)
        return inner if isinstance(inner, nn.Module) else None

    def parameters(self) -> dict[str, Tensor]:
        """The backend's trainable parameters, by name."""
        named = () if self.module is None else self.module.named_parameters()
        return {name: parameter for name, parameter in named if parameter.requires_grad}

    def __call__(self, call: Call, context: Context | None = None) -> Tensor:
        if context is None and self.context is not None:
            context = self.context if self.context.is_live else self.context.replica()
        if not self.passes_context_on:
            return self._call(call, context)
        thread = this_thread()
        outer, _CONTEXTS[thread] = _CONTEXTS.get(thread), context
        try:
            return self._call(call, context)
        finally:
            _CONTEXTS[thread] = outer

    def _call(self, call: Call, context: Context | None) -> Tensor:
        call = self.with_plain_mask(call)
        needed = call.needed_options()
        options: dict[str, Any] = {"context": context} if self.names_context else {}
        for name in OPTIONS:
            if name in needed and name not in self.named and not self.takes_any:
                raise UnsupportedArgumentError(
                    f"This attention call needs `{name}`, but {self.name}() does not take it. "
                    f"Add `{name}` to its signature, with the meaning it has in torch's SDPA."
                )
            if name in needed or (name in self.named and name not in self.bound):
                options[name] = getattr(call, name)
        if self.is_whole_module:
            output = self.backend(call.value[:, 0], **options)
            return output[:, None] if isinstance(output, Tensor) else output
        if not call.is_nested():
            return self.backend(call.query, call.key, call.value, **options)
        try:
            return self.backend(call.query, call.key, call.value, **options)
        except (RuntimeError, TypeError, ValueError) as error:
            raise AttentionError(
                f"{self.name}() cannot take this call's nested tensors. {PAD_INSTEAD}"
            ) from error

    def with_plain_mask(self, call: Call) -> Call:
        """The call with any `CausalBias` spelled out, in arguments that this backend takes."""
        return call.with_plain_mask(allow_is_causal=self.takes_any or "is_causal" in self.named)

    def in_context(self, context: Context | None) -> "Adapter":
        """The same backend, which remembers a context, so that a call can be made again later."""
        twin = copy.copy(self)
        twin.context = context
        return twin

    def with_module(self, module: nn.Module | None) -> "Adapter":
        """The same backend, computed by a copy of its module, such as a replica on another device."""
        if module is None or module is self.module:
            return self
        twin = copy.copy(self)
        twin.backend = _with_module(self.backend, module)
        return twin

    def isolated_copy(self, dtype: torch.dtype | None = None) -> "Adapter":
        """A copy in eval mode, with parameters of its own, and with those and its context in `dtype`."""

        def copied(tensor: Tensor) -> Tensor:
            return tensor.detach().to(
                dtype if dtype and tensor.is_floating_point() else tensor.dtype, copy=True
            )

        twin = self.in_context(self.context and self.context.replica(copied))
        if self.module is not None:
            # deepcopy refuses a tensor that a forward pass has left behind with its graph.
            kept = (item for module in self.module.modules() for item in vars(module).values())
            memo = {id(item): item.detach() for item in kept if isinstance(item, Tensor) and not item.is_leaf}
            twin.backend = copy.deepcopy(self.backend, memo)
            twin.module.eval().to(dtype)  # type: ignore[union-attr]
        return twin


def _with_module(backend: Backend, module: nn.Module) -> Backend:
    if isinstance(backend, functools.partial):
        return functools.partial(_with_module(backend.func, module), *backend.args, **backend.keywords)
    return getattr(module, backend.__name__) if inspect.ismethod(backend) else module


def _accepted_options(backend: Backend) -> tuple[tuple[str, ...], bool]:
    """The SDPA options and `context`, as far as the signature names them, and whether it has **kwargs."""
    if isinstance(inner := unwrapped(backend), nn.Module) and type(inner).forward is nn.Module.forward:
        raise AttentionError(f"{name_of(backend)} has no forward. Add def forward(self, query, key, value).")
    try:
        signature = signature_of(backend)
    except ValueError:  # builtins, such as torch's own SDPA
        return (), True
    parameters = signature.parameters
    named = tuple(name for name in (*OPTIONS, "context") if name in parameters)
    try:
        signature.bind(*[None] * (1 if is_whole_module(backend) else 3), **dict.fromkeys(named))
    except TypeError as error:
        if is_whole_module(backend):
            raise AttentionError(
                f"{name_of(backend)}{signature} cannot be called as a whole module: {error}. It must take "
                "the tokens, then any of attn_mask and context."
            ) from None
        raise AttentionError(
            f"{name_of(backend)}{signature} cannot be called like torch's SDPA: {error}. It must take "
            f"query, key and value, then any of {', '.join(OPTIONS)} and context. Other arguments need a "
            "value."
        ) from None
    return named, any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
