"""Which kernel a call really ran, and which parameters it used, as the autograd graph records it."""

import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from vitmask.attention.adapter import Adapter, unwrapped
from vitmask.attention.call import Call

_FUSED = re.compile(r"ScaledDotProduct(Flash|Efficient|Cudnn)Attention(ForCpu)?")
_MASKED_SAFE = "_MaskedSafeBackward"
_REARRANGES = re.compile(
    "Accumulate|Cat|Clone|Copy|Expand|Index|Permute|Repeat|Reshape|Select|Slice|Split|[Ss]queeze|Stack|Transpose"
    "|Unbind|View"
)


def kernel_behind(output: Tensor, call: Call, *other_inputs: Tensor | None) -> str | None:
    """The name of the fused kernel, torch's or `masked_safe`'s. None if plain operations made the output."""
    inputs = {item.grad_fn for item in (*call, *other_inputs) if isinstance(item, Tensor)}
    for node in _nodes(output.grad_fn, inputs):
        if fused := _FUSED.match(node.name()):
            return fused[1].lower() + ("_cpu" if fused[2] else "")
        if node.name() == _MASKED_SAFE:
            return node.kernel
    return None


def computes_for_kernel(output: Tensor) -> bool:
    """Whether a fused kernel got a query or key that was computed, and not only rearranged, from leaves."""
    return any(
        not _REARRANGES.search(step.name())
        for node in _nodes(output.grad_fn, set())
        if _FUSED.match(node.name()) or node.name() == _MASKED_SAFE
        for operand, _ in node.next_functions[:2]
        for step in _nodes(operand, set())
    )


def kernel_name(backend: Adapter, call: Call, output: Tensor) -> str:
    """What a run records as the kernel. A backend may say it by a `kernel_name(query)` attribute."""
    if stated := getattr(unwrapped(backend.backend), "kernel_name", None):
        return stated(call.query)
    found = kernel_behind(output, call, backend.context.given_input if backend.context else None)
    return found or ("math" if backend.name == "sdpa" else "python")


def parameters_behind(output: Tensor) -> set[Tensor]:
    """Every nn.Parameter that `output` depends on."""
    leaves = (getattr(node, "variable", None) for node in _nodes(output.grad_fn, set()))
    return {leaf for leaf in leaves if isinstance(leaf, nn.Parameter)}


def _nodes(last: Any, boundary: set[Any]) -> Iterator[Any]:
    seen, frontier = {None, *boundary}, [last]
    while frontier:
        if (node := frontier.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            frontier.extend(parent for parent, _ in node.next_functions)
