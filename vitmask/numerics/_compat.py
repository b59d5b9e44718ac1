"""This package's uses of torch's private names. tests/numerics/test_compat.py has a test for each."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_leaves_with_path, tree_map_with_path

CPU_FUSED_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu  # it has no FLOP formula


def tensors_by_path(value: Any, root: str) -> dict[str, Tensor]:
    """Every tensor in a nesting, under a name such as `root['values'][0]`."""
    leaves = tree_leaves_with_path(value)
    return {root + keystr(path): leaf for path, leaf in leaves if isinstance(leaf, Tensor)}


def with_tensors_by_path(value: Any, root: str, tensors: Mapping[str, Tensor]) -> Any:
    """A copy of the nesting, with those of `tensors` that have a name from `tensors_by_path` put in."""
    return tree_map_with_path(lambda path, leaf: tensors.get(root + keystr(path), leaf), value)


def all_finite_on_cpu(gradients: list[Tensor]) -> bool:
    """GradScaler's check for NaN and infinity, at a scale of one. A public form of it would replace this."""
    found = torch.zeros((), dtype=torch.float32, device="cpu")
    torch._amp_foreach_non_finite_check_and_unscale_(gradients, found, torch.ones_like(found))
    return not found
