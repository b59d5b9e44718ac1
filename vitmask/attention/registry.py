"""The backends by name, and loading one with its options."""

import ast
import functools
import hashlib
import inspect
from collections.abc import Mapping
from typing import Any

from vitmask.attention.adapter import Adapter, name_of
from vitmask.attention.backends.masked_safe.function import masked_safe
from vitmask.attention.backends.reference import reference
from vitmask.attention.backends.sdpa import sdpa
from vitmask.attention.call import Backend
from vitmask.errors import AttentionError
from vitmask.targets import locate

# `control` differs from `sdpa` in its initial weights, not in its attention.
BUILT_IN: dict[str, Backend] = {
    "sdpa": sdpa,
    "control": sdpa,
    "reference": reference,
    "masked_safe": masked_safe,
}


def load_backend(name: str, address: str | None, options: Mapping[str, Any]) -> Backend:
    """The backend with `options` bound as keyword arguments."""
    backend = BUILT_IN[name] if address is None else locate(address, "attention.fn")
    if options:
        try:
            inspect.signature(backend).bind_partial(**options)
        except TypeError as error:
            raise AttentionError(
                f"The attention config does not fit {name_of(backend)}(): it {error}. "
                "Remove that key, or add the argument to the function."
            ) from None
        backend = functools.partial(backend, **options)
    Adapter(backend)  # raises now, not mid-run, if the signature cannot work
    return backend


def source_digest(backend: Backend) -> str | None:
    """A hash of the file that defines the function, blind to comments and layout."""
    module = inspect.getmodule(getattr(backend, "func", backend))
    try:
        code = ast.unparse(ast.parse(inspect.getsource(module))) if module else None
    except (OSError, TypeError):  # compiled or built in
        return None
    return None if code is None else hashlib.sha256(code.encode()).hexdigest()[:16]
