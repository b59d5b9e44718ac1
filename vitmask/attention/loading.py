"""Turn a backend's name, or the address of a user's function, into a callable."""

import ast
import difflib
import functools
import hashlib
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from vitmask.attention.contract import Adapter, Backend, name_of
from vitmask.attention.fused import sdpa
from vitmask.attention.safe import masked_safe
from vitmask.attention.textbook import reference
from vitmask.errors import AttentionError

# `control` differs from `sdpa` in its initial weights, not in its attention.
BUILT_IN: dict[str, Backend] = {
    "sdpa": sdpa,
    "control": sdpa,
    "reference": reference,
    "masked_safe": masked_safe,
}
_FORMS = "attention.fn is pkg.module.name or path/file.py:name"


def load_backend(name: str, address: str | None, options: Mapping[str, Any]) -> Backend:
    """The backend with `options` bound as keyword arguments."""
    backend = BUILT_IN[name] if address is None else _load_function(address)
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


def _load_function(address: str) -> Backend:
    source, _, name = address.rpartition(":" if ":" in address else ".")
    if not source or not name or address.endswith(".py"):
        raise AttentionError(f"'{address}' does not name a function. {_FORMS}.")
    try:
        module = _import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    except AttentionError:
        raise
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        frames = [frame for frame in frames if Path(source).stem.split(".")[-1] in frame.filename]
        place = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
        raise AttentionError(
            f"Importing {source} failed{place}: {type(error).__name__}: {error}\n"
            f"Fix that, or check the address: {_FORMS}."
        ) from error
    if not callable(getattr(module, name, None)):
        functions = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        close = difflib.get_close_matches(name, functions, cutoff=0) or ["none"]
        raise AttentionError(f"{source} has no function '{name}'. Its closest functions: {', '.join(close)}.")
    return getattr(module, name)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise AttentionError(f"There is no file {path}. {_FORMS}.")
    path = path.resolve()
    # The hash keeps a file named like an installed module, such as attention.py, from replacing it.
    name = f"vitmask_custom_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import the files beside it
    spec.loader.exec_module(module)
    return module
