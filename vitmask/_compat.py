"""Importing a library in part, which rests on its insides. tests/training/test_startup.py tests it."""

import importlib.metadata
import importlib.util
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from types import ModuleType
from typing import Any

_PLOT = "torchmetrics.utilities.plot"


@contextmanager
def standing_in(name: str, stand_in: Any) -> Iterator[None]:
    """A block in which importing a module that is not loaded yet gives the stand-in."""
    is_ours = name not in sys.modules
    sys.modules.setdefault(name, stand_in)
    try:
        yield
    finally:
        if is_ours:
            del sys.modules[name]


@contextmanager
def torchmetrics_deferred() -> Iterator[None]:
    """A block in which torchmetrics has only the two classes that Lightning imports.

    Its `__init__`, which loads SciPy, matplotlib and transformers, runs once anything more is asked of it.
    """
    if "torchmetrics" in sys.modules:
        yield
        return
    spec: Any = importlib.util.find_spec("torchmetrics")
    package: Any = importlib.util.module_from_spec(spec)

    def complete(name: str) -> Any:
        del package.__getattr__
        package.__path__ = spec.submodule_search_locations
        spec.loader.exec_module(package)
        return getattr(package, name)

    package.__version__, package._logger = importlib.metadata.version(spec.name), logging.getLogger(spec.name)
    sys.modules[spec.name], plot = package, ModuleType(_PLOT)
    vars(plot)["__getattr__"] = _plotting_later
    with standing_in(_PLOT, plot), suppress(ImportError):  # a version with another layout is loaded whole
        import_module("torchmetrics.utilities")  # first, since it and `metric` import each other
        package.Metric = import_module("torchmetrics.metric").Metric
        package.MetricCollection = import_module("torchmetrics.collections").MetricCollection
    package.__getattr__ = complete
    yield
    if "__getattr__" in vars(package):
        del package.__path__  # which every later import from the package asks for


def _plotting_later(name: str) -> Any:
    """What stands for a name in torchmetrics' plotting module: a type alias, or a function."""
    if name.startswith("__"):
        raise AttributeError(name)
    if name.isupper():
        return Any
    return lambda *args, **kwargs: getattr(import_module(_PLOT), name)(*args, **kwargs)
