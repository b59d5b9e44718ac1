"""Which kernel a call really ran, as the autograd graph records it."""

import re

from torch import Tensor

from vitmask.attention.call import Call

_FUSED = re.compile(r"ScaledDotProduct(Flash|Efficient|Cudnn)Attention(ForCpu)?")


def kernel_behind(output: Tensor, call: Call) -> str | None:
    """torch's fused kernel or `masked_safe`'s; None if the call was made of ordinary operations."""
    seen = {item.grad_fn for item in call if isinstance(item, Tensor)} | {None}
    frontier = [output.grad_fn]
    while frontier:
        node = frontier.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if fused := _FUSED.match(node.name()):
            return fused[1].lower() + ("_cpu" if fused[2] else "")
        if node.name() == "_MaskedSafeBackward":
            return node.kernel  # type: ignore[attr-defined]
        frontier.extend(parent for parent, _ in node.next_functions)
    return None
