"""Importing by name. The user's own code has an address: `pkg.module.name` or `path/file.py:name`."""

import difflib
import gc
import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from vitmask.errors import ConfigError

# Builds what a config with a `_target_` describes: (config, its key for errors, **further arguments).
Instantiate = Callable[..., Any]

_FORMS = "pkg.module.name or path/file.py:name"
_FILE_MODULE = "vitmask_custom_"


def is_address(text: str) -> bool:
    """Whether the text is meant as an address, and not as a plain name such as `gated` or `window_0.5`."""
    return (
        ":" in text or text.endswith(".py") or ("." in text and all(map(str.isidentifier, text.split("."))))
    )


def absolute_address(address: str) -> str:
    """The address in a form that holds from any working directory."""
    file, _, name = address.rpartition(":")
    return f"{os.path.abspath(os.path.expanduser(file))}:{name}" if file.endswith(".py") else address


def expand_home(text: str) -> str:
    """An argument for the user's code, which is a path if it starts with `~/`."""
    return os.path.expanduser(text) if text.startswith("~/") else text


def short_name(address: str) -> str:
    """The name of the function or class alone."""
    return address.replace(":", ".").rpartition(".")[2]


def importable_address(address: str) -> str:
    """The dotted name under which what `locate` has loaded can be imported."""
    source, _, name = address.rpartition(":")
    return f"{_module_name(Path(source))}.{name}" if source.endswith(".py") else address.replace(":", ".")


def locate(address: str, key: str) -> Callable[..., Any]:
    """The function or class at `address`. Errors name `key`, the config key that gave it."""
    source, _, name = expand_home(address).rpartition(":" if ":" in address else ".")
    if not source or not name or address.endswith(".py"):
        raise ConfigError(f"'{address}' does not name a function or a class. {key} is {_FORMS}.")
    if source.endswith(".py") and not Path(source).is_file():
        raise ConfigError(f"There is no file {source}. {key} is {_FORMS}.")
    try:
        owner = _import_file(Path(source)) if source.endswith(".py") else _import_dotted(source)
    except Exception as error:
        raise ConfigError(
            f"Importing {source} failed{place_of(error)}: {type(error).__name__}: {error}\n"
            f"Fix that, or check the address: {key} is {_FORMS}."
        ) from error
    if not callable(found := getattr(owner, name, None)):
        defined = [
            own for own, item in vars(owner).items() if inspect.isroutine(item) or inspect.isclass(item)
        ]
        close = ", ".join(difflib.get_close_matches(name, defined, cutoff=0) or ["none"])
        raise ConfigError(f"{source} has no '{name}'. Its closest functions and classes: {close}.")
    return found


def parameters_of(address: str, key: str) -> set[str]:
    """The names in the signature of what is at `address`."""
    try:
        return set(inspect.signature(locate(address, key)).parameters)
    except ValueError:  # a builtin
        return set()


def place_of(error: BaseException) -> str:
    """` at FILE, line N`, for the last place in the user's own code that an error passed through."""
    return place_in(traceback.extract_tb(error.__traceback__))


def place_in(stack: traceback.StackSummary) -> str:
    """` at FILE, line N`, for the innermost frame that is in the user's own code."""
    libraries = (sys.base_prefix, sys.prefix, str(Path(__file__).parent), "<")
    frames = [frame for frame in stack if not frame.filename.startswith(libraries)]
    return f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""


def forget_files() -> None:
    """Make `locate` read files anew, as the next command in this process must."""
    for name in [name for name in sys.modules if name.startswith(_FILE_MODULE)]:
        del sys.modules[name]


def import_and_freeze(name: str) -> ModuleType:
    """Import a module that pulls in large libraries, and hide their objects from the garbage collector.

    Those million objects live until the process ends. Frozen, they slow no collection, fork or exit.
    """
    if name in sys.modules or not gc.isenabled():
        return importlib.import_module(name)
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def _import_dotted(source: str) -> Any:
    try:
        return importlib.import_module(source)
    except ModuleNotFoundError as error:
        parent, _, name = source.rpartition(".")
        if error.name == source and parent and hasattr(module := importlib.import_module(parent), name):
            return getattr(module, name)  # a class, as in pkg.Class.from_pretrained
        raise


def _module_name(path: Path) -> str:
    # The hash keeps a file named like an installed module, such as attention.py, from replacing it.
    return _FILE_MODULE + hashlib.sha256(bytes(path.resolve())).hexdigest()[:8]


def _import_file(path: Path) -> ModuleType:
    if (name := _module_name(path)) in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path := path.resolve())
    assert spec is not None
    assert spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import the files beside it
    spec.loader.exec_module(module)
    return module
