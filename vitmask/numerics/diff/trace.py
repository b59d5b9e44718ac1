"""`Trace`: one repeatable pass through a model, with what went into each module and what came out.

Two right models draw their dropout masks differently. So here no dropout drops anything, but each still
scales by 1/(1 - p): the results are repeatable, and a wrong rate or a missing rescale shows in them.
"""

import math
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge

from vitmask.attention._compat import map_tensors, tensors_in
from vitmask.attention.adapter import Adapter
from vitmask.attention.backends.sdpa import sdpa
from vitmask.attention.call import Call
from vitmask.attention.handwritten.deferred import Deferred
from vitmask.attention.interceptor import Interceptor
from vitmask.attention.observing import observing
from vitmask.attention.sites import is_in_backend
from vitmask.attention.swap import attention_sites
from vitmask.numerics.judge import rms
from vitmask.numerics.mistakes import SDPA, Mistake
from vitmask.numerics.precision import noise_like, reseed, seeded, without_side_effects, without_tf32

_DROPOUTS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, torch.dropout}
_COINS = {torch.bernoulli, Tensor.bernoulli, Tensor.bernoulli_}
_UNIFORMS = {torch.rand, torch.rand_like, Tensor.uniform_}
_PRODUCTS = {torch.matmul, torch.mm, torch.addmm, Tensor.matmul, Tensor.mm, Tensor.__matmul__}
_CASTS: dict[Any, Any] = {
    Tensor.float: torch.float32,
    Tensor.half: torch.half,
    Tensor.bfloat16: torch.bfloat16,
}


class Inputs(NamedTuple):
    """The arguments of a call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Draw(NamedTuple):
    """One dropout: its rate, unless it is written with `rand`, and how many random numbers it takes."""

    rate: float | None
    size: int


@dataclass(eq=False)
class Activation:
    """A tensor as it was at a module's boundary, before anything changed it in place."""

    tensor: Tensor
    value: Tensor
    node: Node | None
    gradient: Tensor | None = None

    @cached_property
    def size(self) -> float:
        return rms(self.value)

    @property
    def was_overwritten(self) -> bool:
        return self.tensor.grad_fn is not self.node


@dataclass(eq=False)
class ModuleCall:
    """One call of one module."""

    name: str
    module: nn.Module
    parent: "ModuleCall | None"
    arguments: Inputs
    input: Activation | None
    output: Activation | None = None
    draws: list[Draw] = field(default_factory=list)  # its children's too

    def lineage(self) -> Iterator["ModuleCall"]:
        yield self
        yield from self.parent.lineage() if self.parent else ()


class Event(NamedTuple):
    """A module is entered, or returns."""

    call: ModuleCall
    is_return: bool

    @property
    def activation(self) -> Activation | None:
        return self.call.output if self.is_return else self.call.input


@dataclass(eq=False)
class Trace:
    """A pass through a model, run on creation, with its `result` or its `error` and the `events` on the way.

    Args:
        model: A model on scratch tensors, or one of its modules.
        inputs: Its arguments, which stay as they are.
        training: The mode to run in.
        uniform: What `torch.rand` returns.
        seed: For all that is left to chance.
        mistake: An error to commit on the model's behalf.
        with_gradients: Keep the gradient of every activation, for a later `backward`.
    """

    model: nn.Module
    inputs: Inputs
    training: bool = False
    uniform: float = 0.5
    seed: int = 0
    mistake: Mistake | None = None
    with_gradients: bool = False

    def __post_init__(self) -> None:
        self.torch_calls = TorchCalls(self.uniform, self.training, self.mistake)
        self.events: list[Event] = []
        self.open_calls: list[tuple[ModuleCall, int]] = []  # each with the number of draws before it
        self.result: Any = None
        self.error: Exception | None = None
        self._activations: dict[int, Activation] = {}

        given = _first_float(self.inputs)
        leaf = self.images = torch.empty(0) if given is None else given.detach().requires_grad_()
        args, kwargs = map_tensors(lambda tensor: (leaf if tensor is given else tensor).clone(), self.inputs)
        random.seed(self.seed)
        np.random.seed(self.seed)
        reseed(next(iter(tensors_in(self.inputs)), torch.empty(0)).device, self.seed)
        self.model.train(self.training)
        try:
            with self.torch_calls.intercepted(self.model), self._recorded():
                self.result = unwrapped(self.model)(*args, **kwargs)
        except Exception as error:
            self.error = error
        self.draws = list(self.torch_calls.draws)  # a checkpoint draws again in the backward pass

    def again(self, **changes: Any) -> "Trace":
        """Another pass, with some arguments changed."""
        return replace(self, **changes)

    @property
    def calls(self) -> list[ModuleCall]:
        """The module calls, in the order in which they returned."""
        return [event.call for event in self.events if event.is_return]

    @property
    def root(self) -> ModuleCall:
        return self.events[0].call

    def backward(self, outputs: list[Tensor]) -> dict[str, Tensor]:
        """The parameters' gradients, for a random upstream gradient that depends only on the shapes."""
        generator = seeded()
        upstream = [noise_like(output, generator) * output.isfinite() for output in outputs]
        live = [index for index, output in enumerate(outputs) if output.requires_grad]
        self.model.zero_grad()
        # Given tensors, torch would step out of the mode, and a checkpoint would be recomputed without it.
        edges = [get_gradient_edge(outputs[index]) for index in live]
        with self.torch_calls.intercepted(self.model):
            torch.autograd.backward(edges, [upstream[index] for index in live])
        return {name: gradient_of(weight) for name, weight in self.model.named_parameters()}

    def _recorded(self) -> ExitStack:
        hooks = ExitStack()
        for name, module in self.model.named_modules():
            if not is_in_backend(name) and not isinstance(module, torch.jit.ScriptModule):
                enter = partial(self._enter, name)
                hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._leave))
        return hooks

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> Inputs | None:
        if any(isinstance(tensor, Deferred) for tensor in tensors_in((args, kwargs))):
            return None  # a layer inside swapped attention, such as its dropout, which the backend stands for
        tokens = _first_float((args, kwargs))
        if self.with_gradients and type(tokens) is Tensor and tokens.requires_grad:
            # A view of its own gets the gradient that comes through this module, and no other.
            view = tokens.view_as(tokens)
            args = tuple(view if item is tokens else item for item in args)
            kwargs = {key: view if item is tokens else item for key, item in kwargs.items()}
        arguments = map_tensors(lambda tensor: self._activation(tensor).value, Inputs(args, kwargs))
        parent = self.open_calls[-1][0] if self.open_calls else None
        call = ModuleCall(name, module, parent, arguments, self._main_activation((args, kwargs)))
        self.open_calls.append((call, len(self.torch_calls.draws)))
        self.events.append(Event(call, is_return=False))
        return Inputs(args, kwargs) if self.with_gradients else None

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if all(call.module is not module for call, _ in self.open_calls):
            return
        call, draws_before = self.open_calls.pop()
        while call.module is not module:  # a child raised, and this module caught it
            call, draws_before = self.open_calls.pop()
        call.output, call.draws = self._main_activation(output), self.torch_calls.draws[draws_before:]
        self.events.append(Event(call, is_return=True))

    def _main_activation(self, value: Any) -> Activation | None:
        return None if (tensor := _first_float(value)) is None else self._activation(tensor)

    def _activation(self, tensor: Tensor) -> Activation:
        known = self._activations.get(id(tensor))
        if known and known.node and not known.was_overwritten:
            return known
        found = self._activations[id(tensor)] = Activation(tensor, tensor.detach().clone(), tensor.grad_fn)
        if self.with_gradients and found.node:
            tensor.register_hook(partial(setattr, found, "gradient"))
        return found


class TorchCalls:
    """A trace's torch calls: it holds dropout still, keeps float64 from being narrowed, and takes notes."""

    def __init__(self, uniform: float, training: bool, mistake: Mistake | None) -> None:
        self.uniform, self.training, self.mistake = uniform, training, mistake
        self.draws: list[Draw] = []
        self.functions: set[Any] = set()
        self.attention: Call | None = None  # the first call
        self.used: dict[int, bool] = {}  # the ids of parameters by first use, and whether that was `x @ W`
        self.dtypes: set[torch.dtype] = set()  # of activations
        self.casts_skipped: set[torch.dtype] = set()

    def intercepted(self, model: nn.Module) -> ExitStack:
        """A block in which the model's torch calls come here, and those of its swapped sites too."""
        stack = ExitStack()
        stack.enter_context(Interceptor(partial(self._attend, "", Adapter(sdpa)), self._run))
        if attention_sites(model):
            stack.enter_context(observing(model, self._attend))
        return stack

    def _attend(self, site: str, backend: Callable[[Call], Tensor], call: Call) -> Tensor:
        self.functions.add(SDPA)
        self.attention = self.attention or call
        if self.mistake and SDPA in self.mistake.functions:
            backend = self.mistake.replacement
        if not call.dropout_p:
            return backend(call)
        weights = math.prod(call.query.shape[:-1]) * call.key.shape[-2]
        return backend(call._replace(dropout_p=0.0)) * self._rescale(call.dropout_p, weights)

    def _run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.functions.add(func)
        if self.mistake and func in self.mistake.functions:
            result = self.mistake.replacement(*args, **kwargs)
        elif func in _DROPOUTS:
            result = self._dropout(func, *args, **kwargs)
        else:
            result = self._without_narrowing(func, args, kwargs)
            if func in _COINS or func in _UNIFORMS:
                self._fix_outcome(result, func, args, kwargs)
        for output in result if isinstance(result, tuple) else (result,):
            if isinstance(output, Tensor) and output.requires_grad:
                self.dtypes.add(output.dtype)
                last = (None, *args, *kwargs.values())[-1]
                for given in tensors_in((args, kwargs)):
                    if isinstance(given, nn.Parameter):
                        self.used.setdefault(id(given), func in _PRODUCTS and given is last)
        return result

    def _dropout(
        self, func: Any, input: Tensor, p: float, training: bool = True, inplace: bool = False, **rest: bool
    ) -> Tensor:
        if not p or not rest.get("train", training):
            return input
        drawn_for = input.shape if func in (F.dropout, torch.dropout) else input.shape[:2]
        scale = self._rescale(p, math.prod(drawn_for))
        return input.mul_(scale) if inplace else input * scale

    def _rescale(self, rate: float, size: int) -> float:
        self.draws.append(Draw(rate, size))
        return 1.0 if not self.training else 1 / (1 - rate) if rate < 1 else 0.0

    def _fix_outcome(self, drawn: Tensor, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Overwrite the random numbers of a dropout that is written by hand."""
        if func in _UNIFORMS:
            if func is not Tensor.uniform_ or (len(args) == 1 and not kwargs):
                drawn.detach().fill_(self.uniform)
                self.draws.append(Draw(None, drawn.numel()))
            return
        given = args[1] if len(args) > 1 else kwargs.get("p", 0.5 if func is Tensor.bernoulli_ else args[0])
        chance = torch.as_tensor(given, dtype=torch.float64, device="cpu").detach()
        drawn.detach().copy_(chance >= self.uniform)
        if rate := 1 - chance.mean().item():
            self.draws.append(Draw(rate, drawn.numel()))

    def _without_narrowing(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call `func` in float64, since `scores.float()` is meant to add precision, not to take some away."""
        is_wide = args and isinstance(args[0], Tensor) and args[0].dtype == torch.float64
        if not is_wide or not args[0].requires_grad or func is Tensor.view:
            return func(*args, **kwargs)

        def widened(item: Any) -> Any:
            if isinstance(item, torch.dtype) and item in _CASTS.values():
                self.casts_skipped.add(item)
                return torch.float64
            return item

        if func in _CASTS:
            return args[0].to(widened(_CASTS[func]))
        return func(*map(widened, args), **{name: widened(item) for name, item in kwargs.items()})


def tracing(device: torch.device) -> ExitStack:
    """The block that traces run in: gradients on, TF32 and the compiler off, every random state put back."""
    stack = ExitStack()
    for block in (without_side_effects(device), without_tf32(), torch.enable_grad()):
        stack.enter_context(block)
    stack.callback(random.setstate, random.getstate())
    stack.callback(np.random.set_state, np.random.get_state())
    if "torch._dynamo" in sys.modules:  # else nothing is compiled, and importing it takes seconds
        stack.enter_context(torch.compiler.set_stance("force_eager"))
    return stack


def gradient_of(leaf: Tensor) -> Tensor:
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.to_dense()


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside DDP, whose own forward would wait for the other ranks."""
    return model.module if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel) else model


def paired_outputs(stock: Any, mine: Any) -> list[tuple[Tensor, Tensor]]:
    """The tensors that both models return: by key where both have keys, and else in order."""
    stock, mine = _fields(stock), _fields(mine)
    if isinstance(stock, dict) and isinstance(mine, dict) and stock.keys() & mine.keys():
        return [pair for key in stock if key in mine for pair in paired_outputs(stock[key], mine[key])]
    theirs, ours = tensors_in(stock), tensors_in(mine)
    if len(theirs) != len(ours):  # one returns more, such as a loss or the attention weights
        shared = {tensor.shape for tensor in theirs} & {tensor.shape for tensor in ours}
        theirs, ours = ([t for t in side if t.shape in shared or not shared] for side in (theirs, ours))
    return list(zip(theirs, ours, strict=False))


def _fields(output: Any) -> Any:
    """A mapping, a dataclass or the like as a plain dict."""
    if isinstance(output, Mapping):
        return dict(output)
    return output if isinstance(output, Tensor | tuple) else getattr(output, "__dict__", output)


def _first_float(value: Any) -> Tensor | None:
    """The tensor that stands for a module's input or output: the tokens, not a mask or the weights."""
    floats = (found for found in tensors_in(value) if found.is_floating_point() and not found.is_nested)
    return next((found for found in floats if not isinstance(found, Deferred)), None)
