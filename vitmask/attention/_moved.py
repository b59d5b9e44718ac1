"""The module names under which a model that was pickled whole by vitmask 0.1 looks for our code."""

import sys

from vitmask.attention import adapter, swap
from vitmask.attention.backends import reference, sdpa
from vitmask.attention.backends.masked_safe import function

sys.modules |= {
    "vitmask.attention.contract": adapter,
    "vitmask.attention.fused": sdpa,
    "vitmask.attention.routing": swap,
    "vitmask.attention.safe": function,
    "vitmask.attention.textbook": reference,
}
