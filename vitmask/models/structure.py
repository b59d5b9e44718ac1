"""What any model's parameters are for: the layer that each belongs to, and which are kernels.

No names are read, so this holds for timm's, torchvision's and transformers' models, and for one's own.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention, nn.RNNBase)
_PRODUCTS = ("linear", "matmul", "mm", "einsum", "tensordot", "conv1d", "conv2d", "conv3d")  # name endings


class Usage(TorchFunctionMode):
    """How a forward pass inside this block uses the parameters.

    Attributes:
        order: The parameters by their first use.
        kernels: Those that meet the activations in a matrix product or a convolution.
    """

    def __init__(self) -> None:
        super().__init__()
        self.order: dict[Tensor, None] = {}
        self.kernels: set[Tensor] = set()
        self._made_from = WeakIdKeyDictionary()  # the parameter behind a tensor such as `weight.T`

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if torch.compiler.is_compiling() or not any(True for _ in _tensors(result)):
            return result
        given = list(_tensors([args, list((kwargs or {}).values())]))
        sources = [each if isinstance(each, nn.Parameter) else self._made_from.get(each) for each in given]
        parameters = [source for source in sources if source is not None]
        self.order |= dict.fromkeys(parameters)
        name = getattr(func, "__name__", "").strip("_")
        if name.endswith(_PRODUCTS) and len(parameters) < len(given):
            self.kernels.update(parameters)
        elif parameters and sources[0] is not None and (len(given) == 1 or name.endswith("_as")):
            for tensor in _tensors(result):
                self._made_from[tensor] = sources[0]
        return result


def undecayed(model: nn.Module, usage: Usage | None = None) -> set[str]:
    """The parameters that are no layer's kernel, such as tokens, positions and tables of biases.

    Without `usage`, the shape tells: a token has an axis of length one, along which it is repeated.
    """
    layers = [module for module in model.modules() if isinstance(module, _LAYERS)]
    tables = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)]
    kernels: set[Tensor] = {kernel for layer in layers for kernel in layer.parameters()}
    if usage is None:
        kernels |= {parameter for parameter in model.parameters() if 1 not in parameter.shape} - set(tables)
    else:
        kernels |= usage.kernels
    return {name for name, parameter in model.named_parameters() if parameter not in kernels}


def layer_numbers(model: nn.Module, usage: Usage | None = None) -> dict[str, int] | None:
    """Each parameter's layer: 0 before the blocks, then one for each, and one for what follows them.

    Without `usage`, the parameters count in the order of their definition. None if there are no blocks.
    """
    block_of: dict[Tensor, nn.Module] = {
        each: block for block in _blocks(model) for each in block.parameters()
    }
    reached: dict[nn.Module, int] = {}
    numbers = {}
    for parameter in model.parameters() if usage is None else usage.order:
        if parameter in block_of:
            reached.setdefault(block_of[parameter], len(reached) + 1)
        else:
            numbers[parameter] = len(reached) + 1 if reached else 0
    if not reached:
        return None
    numbers |= {parameter: reached[block] for parameter, block in block_of.items() if block in reached}
    last = max(numbers.values())
    return {name: numbers.get(parameter, last) for name, parameter in model.named_parameters()}


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of containers that have layers of their own. A stage gives its blocks."""
    for part in _parts(module):
        if not isinstance(module, _CONTAINERS) or any(map(_is_stack, (part, *part.children()))):
            yield from _blocks(part)
        elif _parts(part):
            yield part


def _is_stack(module: nn.Module) -> bool:
    parts = _parts(module) if isinstance(module, _CONTAINERS) else []
    return len(set(map(type, parts))) == 1 and all(map(_parts, parts))


def _parts(module: nn.Module) -> list[nn.Module]:
    return [child for child in module.children() if next(child.parameters(), None) is not None]


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)
