"""`masked_safe` under torch.compile inside a torch.func transform.

This is a module of its own, imported on first use, because `allow_in_graph` imports the whole compiler.
"""

from typing import Any

import torch
from torch import Tensor

from vitmask.attention.backends.masked_safe.autograd import Transformable


@torch.compiler.allow_in_graph
def attend_in_transform(*fields: Any) -> Tensor:
    """The output, as one call in Dynamo's graph: it cannot trace `Transformable`, but AOTAutograd can."""
    return Transformable.apply(*fields)[0]
