"""What torch.compile calls inside a torch.func transform. Importing this module imports the compiler."""

from typing import Any

import torch
from torch import Tensor

from vitmask.attention.backends.masked_safe.autograd import Transformable


@torch.compiler.allow_in_graph
def attend_in_transform(*fields: Any) -> Tensor:
    """Dynamo cannot trace that class, but the stage after it can."""
    return Transformable.apply(*fields)[0]
