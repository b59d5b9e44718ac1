"""This package's uses of torch's private names. tests/numerics/test_compat.py has a test for each."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


def tensors_in(value: Any) -> list[Tensor]:
    """Every tensor in nested tuples, lists and dicts. A public `torch.utils.pytree` would replace this."""
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of the nesting with each tensor changed. One that occurs twice, as query and key, stays one."""
    return tree_map_only(Tensor, cache(change), value)


def all_finite_on_cpu(gradients: list[Tensor]) -> bool:
    """GradScaler's check for NaN and infinity, at a scale of one. A public form of it would replace this."""
    found = torch.zeros((), dtype=torch.float32, device="cpu")
    torch._amp_foreach_non_finite_check_and_unscale_(gradients, found, torch.ones_like(found))
    return not found
