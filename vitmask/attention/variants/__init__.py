"""Published variants of attention, one to a file. They use nothing that a user's own could not."""

from vitmask.attention.variants.differential import Differential
from vitmask.attention.variants.gated import Gated
from vitmask.attention.variants.linear import Linear
from vitmask.attention.variants.qk_norm import QKNorm
from vitmask.attention.variants.relative_bias import RelativeBias
from vitmask.attention.variants.rope import Rope
from vitmask.attention.variants.sigmoid import Sigmoid
from vitmask.attention.variants.sinks import Sinks
from vitmask.attention.variants.softcap import Softcap
from vitmask.attention.variants.value_residual import ValueResidual
from vitmask.attention.variants.window import Window

__all__ = [
    "Differential",
    "Gated",
    "Linear",
    "QKNorm",
    "RelativeBias",
    "Rope",
    "Sigmoid",
    "Sinks",
    "Softcap",
    "ValueResidual",
    "Window",
]
