"""The module names under which a model that was pickled whole by vitmask 0.1 looks for our code."""

import sys
from types import ModuleType

from vitmask.attention import adapter, routes, swap
from vitmask.attention.backends import reference, sdpa
from vitmask.attention.backends.masked_safe import function

routing = ModuleType("vitmask.attention.routing")
vars(routing).update(vars(swap), __name__=routing.__name__, _RoutedForward=routes.Route)

sys.modules |= {
    "vitmask.attention.contract": adapter,
    "vitmask.attention.fused": sdpa,
    "vitmask.attention.routing": routing,
    "vitmask.attention.safe": function,
    "vitmask.attention.textbook": reference,
}
