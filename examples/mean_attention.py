"""No attention at all: every token gets the plain mean of the values.

A recipe can rank kinds of attention only if it scores clearly less with this one:

vitmask train -m experiment=cifar10_quick data.root=PATH attention=sdpa,examples/mean_attention.py:mean
"""

from torch import Tensor


def mean(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return value.mean(-2, keepdim=True).expand(*query.shape[:-1], -1)


mean.variant = True  # type: ignore[attr-defined]
