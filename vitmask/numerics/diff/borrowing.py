"""Run a model on scratch tensors, and hand it back as it was.

A deep copy would not do: a patched `forward` that closes over its module would still run the original.
"""

import copy
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vitmask.attention.backends.masked_safe.dispatch import quiet_kernel_choice
from vitmask.numerics.diff.tensors import map_tensors
from vitmask.numerics.precision import isolated, reseed


@contextmanager
def borrowed(model: nn.Module, device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """A block in which the model's attributes are copies, its floats are `dtype`, and nothing is frozen."""

    def scratch(tensor: Tensor) -> Tensor:
        twin = converted(tensor, device, dtype)
        return nn.Parameter(twin, twin.is_floating_point()) if isinstance(tensor, nn.Parameter) else twin

    def copied(value: Any) -> Any:
        if isinstance(value, torch.Generator):
            return value.clone_state()
        return copy.copy(value) if isinstance(value, set) else map_tensors(scratch, value, done)

    outside = [inner for module in unregistered(model).values() for inner in module.modules()]
    originals = {module: dict(vars(module)) for module in (*model.modules(), *outside)}
    done: dict[int, Tensor] = {}  # one for the whole model, so that tied weights stay tied
    try:
        for module, attributes in originals.items():
            vars(module).update({name: copied(value) for name, value in attributes.items()})
        yield
    finally:
        for module, attributes in originals.items():
            vars(module).clear()
            vars(module).update(attributes)


def converted(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    return tensor.detach().to(device, dtype if tensor.is_floating_point() else None, copy=True)


def unregistered(model: nn.Module) -> dict[str, nn.Module]:
    """Modules with parameters that sit in a plain list or dict, where `parameters()` does not look."""
    registered, found = set(model.modules()), {}
    for path, module in model.named_modules():
        for name, held in vars(module).items():
            items = enumerate(held) if isinstance(held, list | tuple) else ()
            for key, item in held.items() if isinstance(held, dict) else items:
                if isinstance(item, nn.Module) and item not in registered and list(item.parameters()):
                    found[f"{path}.{name}.{key}".lstrip(".")] = item
    return found


@contextmanager
def laboratory(device: torch.device) -> Iterator[None]:
    """A block with gradients on and the compiler off, which leaves no mark on any global random state."""
    with ExitStack() as stack:
        stack.enter_context(isolated(device))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(quiet_kernel_choice())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if "torch._dynamo" in sys.modules:  # else nothing is compiled, and importing it takes seconds
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def seed_all(device: torch.device, seed: int) -> None:
    """Seed all that `laboratory` restores."""
    random.seed(seed)
    np.random.seed(seed)
    reseed(device, seed)
