"""The class of a swapped module: a subclass of its own, under the same name, whose `forward` takes a route.

torch's `parametrize` and `fully_shard` change a module in the same way. A `forward` set on the instance
would stay bound to the original in a shallow copy or a DataParallel replica, and FX would pass it by.
"""

import functools
from typing import Any, NoReturn

from torch import nn
from torch.nn.utils import parametrize

from vitmask.errors import AttentionError

ROUTE = "attention_route"  # the attribute of a swapped module that holds its `Route`


def change_class(module: nn.Module) -> None:
    own: Any = type(module)
    if hasattr(own, "stock_forward"):
        return
    if parametrize.is_parametrized(module):  # its class must stay on top, to be taken off again
        own.__bases__ = (_swapped(own.__bases__[0]),)
    else:
        module.__class__ = _swapped(own)


@functools.cache
def _swapped(stock: Any) -> Any:
    class Swapped(stock):
        attention_route: Any = None  # an instance that is built from this class is a stock one

        def stock_forward(self, *args: Any, **kwargs: Any) -> Any:
            return stock.forward(self, *args, **kwargs)

        @functools.wraps(stock.forward)
        def forward(self, *args: Any, **kwargs: Any) -> Any:
            if self.attention_route is None:
                return self.stock_forward(*args, **kwargs)
            return self.attention_route.for_module(self)(*args, **kwargs)

        def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
            return _new, (stock,), self.__getstate__()

        def __prepare_scriptable__(self) -> NoReturn:
            raise AttentionError(
                "torch.jit.script cannot compile a model whose attention is swapped: it would read the "
                "stock attention's source. Use torch.export.export, torch.compile or torch.jit.trace."
            )

    for name in ("__name__", "__qualname__", "__module__", "__doc__"):
        setattr(Swapped, name, getattr(stock, name))
    return Swapped


def _new(stock: Any) -> nn.Module:
    return object.__new__(_swapped(stock))
