"""`Adapter`: calls a backend with those of SDPA's arguments that it takes."""

import inspect
from typing import Any

import torch
from torch import Tensor

from vitmask.attention.call import OPTIONS, Backend, Call
from vitmask.errors import AttentionError, UnsupportedArgumentError


def name_of(backend: Backend) -> str:
    inner = getattr(backend, "func", backend)  # see through functools.partial
    return getattr(inner, "__name__", type(inner).__name__)


class Adapter:
    """Calls a function that may take only some of SDPA's arguments, and never drops a needed one."""

    def __init__(self, backend: Backend) -> None:
        if not callable(backend):
            raise AttentionError(
                f"An attention backend is a function called like torch's SDPA, but got {backend!r}. "
                "Pass the function itself, such as vitmask.attention.masked_safe."
            )
        self.backend = backend
        self.name = name_of(backend)
        self.named, self.takes_any = _accepted_options(backend)
        # What the user bound with functools.partial must not be overwritten by the model's defaults.
        self.bound = tuple(getattr(backend, "keywords", ()))

    def __call__(self, call: Call) -> Tensor:
        needed = call.needed_options()
        options: dict[str, Any] = {}
        for name in OPTIONS:
            if name in needed and name not in self.named and not self.takes_any:
                raise UnsupportedArgumentError(
                    f"This attention call needs `{name}`, but {self.name}() does not take it. "
                    f"Add `{name}` to its signature, with the meaning it has in torch's SDPA."
                )
            if name in needed or (name in self.named and name not in self.bound):
                options[name] = getattr(call, name)
        return self.backend(call.query, call.key, call.value, **options)


def _accepted_options(backend: Backend) -> tuple[tuple[str, ...], bool]:
    """The SDPA options that the signature names, and whether it has **kwargs."""
    try:
        signature = inspect.signature(backend.forward if isinstance(backend, torch.nn.Module) else backend)
    except ValueError:  # builtins, such as torch's own SDPA
        return (), True
    parameters = signature.parameters
    named = tuple(name for name in OPTIONS if name in parameters)
    try:
        signature.bind(None, None, None, **dict.fromkeys(named))
    except TypeError as error:
        raise AttentionError(
            f"{name_of(backend)}{signature} cannot be called like torch's SDPA: {error}. It must take "
            f"query, key and value, then any of {', '.join(OPTIONS)}. Other arguments need a value."
        ) from None
    return named, any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
