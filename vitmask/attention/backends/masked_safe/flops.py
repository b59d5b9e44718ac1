"""`masked_safe`'s operations for torch's `FlopCounterMode`, counted as those of SDPA's math kernel are.

That is two products forward and four backward, whatever the mask blocks. Scores that the backward pass
computes again are not the model's work, so they do not count.
"""

import math
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import torch

_COUNTER = "torch.utils.flop_counter"
Shape = tuple[int, ...]


def register_flop_formulas() -> None:
    """Register them now, or else as soon as the counter is imported.

    Importing it here would import Triton, and the first call is too late: a counter copies the formulas.
    """
    if _COUNTER in sys.modules:
        _register(sys.modules[_COUNTER])
    else:
        sys.meta_path.insert(0, _RegisterOnImport())


def _forward_flops(query: Shape, key: Shape, value: Shape, *rest: Any, **results: Any) -> int:
    return 2 * math.prod(query[:3]) * key[2] * (query[3] + value[3])


def _backward_flops(upstream: Shape, output: Shape, row_stats: Shape, *call: Any, **results: Any) -> int:
    return 2 * _forward_flops(*call)


def _register(counter: ModuleType) -> None:
    counter.register_flop_formula(torch.ops.vitmask.masked_safe_forward)(_forward_flops)
    counter.register_flop_formula(torch.ops.vitmask.masked_safe_backward)(_backward_flops)


class _RegisterOnImport:
    """An import hook that loads the counter's module as Python would, and then registers the formulas."""

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _COUNTER or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        loader: Any = spec.loader
        load = loader.exec_module

        def load_and_register(module: ModuleType) -> None:
            load(module)
            _register(module)

        loader.exec_module = load_and_register
        return spec
