"""`Trace`: one pass through a model, with what went into each module and what came out."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge

from vitmask.attention.parameters import is_in_backend
from vitmask.attention.swap import observing
from vitmask.numerics.diff.borrowing import seed_all
from vitmask.numerics.diff.interception import Draw, Interceptor, Mistake
from vitmask.numerics.diff.tensors import first_float, map_tensors, rms, tensors_in


class Inputs(NamedTuple):
    """The arguments of a call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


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


class Trace:
    """Runs a model, and keeps its `result` or its `error`, and the `events` on the way.

    Args:
        model: A borrowed model, or one of its modules.
        inputs: Its arguments, which stay as they are.
        training: The mode to run in.
        uniform: What `torch.rand` returns. With None, dropout is left to chance.
        seed: For all that is left to chance.
        mistake: An error to commit on the model's behalf.
        with_gradients: Keep the gradient of every activation, for a later `backward`.
    """

    def __init__(
        self,
        model: nn.Module,
        inputs: Inputs,
        training: bool,
        *,
        uniform: float | None = 0.5,
        seed: int = 0,
        mistake: Mistake | None = None,
        with_gradients: bool = False,
    ) -> None:
        self.model, self.training, self.with_gradients = model, training, with_gradients
        self.interceptor = Interceptor(uniform, rescale=training, mistake=mistake)
        self.events: list[Event] = []
        self.open_calls: list[tuple[ModuleCall, int]] = []  # each with the number of draws before it
        self.result: Any = None
        self.error: Exception | None = None
        self._activations: dict[int, Activation] = {}

        self.images = first_float(inputs)
        leaf = None if self.images is None else self.images.detach().requires_grad_()
        args, kwargs = map_tensors(lambda t: (leaf if t is self.images else t).clone(), inputs)  # type: ignore[union-attr]
        self.images = leaf
        seed_all(next(iter(tensors_in(inputs)), torch.empty(0)).device, seed)
        model.train(training)
        try:
            with self._intercepted(), self._recorded():
                self.result = unwrapped(model)(*args, **kwargs)
        except Exception as error:
            self.error = error
        self.draws = list(self.interceptor.draws)  # a checkpoint draws again in the backward pass

    @property
    def calls(self) -> list[ModuleCall]:
        """In the order in which they returned."""
        return [event.call for event in self.events if event.is_return]

    @property
    def root(self) -> ModuleCall:
        return self.events[0].call

    def backward(self, outputs: list[Tensor]) -> dict[str, Tensor]:
        """The parameters' gradients, for a random upstream gradient that depends only on the shapes."""
        generator = torch.Generator().manual_seed(0)
        upstream = [torch.randn(out.shape, generator=generator).to(out) * out.isfinite() for out in outputs]
        live = [index for index, output in enumerate(outputs) if output.requires_grad]
        self.model.zero_grad()
        # Given tensors, torch would step out of the mode, and a checkpoint would be recomputed without it.
        edges = [get_gradient_edge(outputs[index]) for index in live]
        with self._intercepted():
            torch.autograd.backward(edges, [upstream[index] for index in live])
        return {
            name: torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
            for name, weight in self.model.named_parameters()
        }

    @contextmanager
    def _intercepted(self) -> Iterator[None]:
        with self.interceptor, observing(self.model, lambda _, fn, call: self.interceptor.attend(call, fn)):
            yield

    def _recorded(self) -> ExitStack:
        hooks = ExitStack()
        for name, module in self.model.named_modules():
            if not is_in_backend(name) and not isinstance(module, torch.jit.ScriptModule):
                enter = partial(self._enter, name)
                hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._leave))
        return hooks

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> Inputs | None:
        tokens = first_float((args, kwargs))
        if self.with_gradients and type(tokens) is Tensor and tokens.requires_grad:
            # A view of its own gets the gradient that comes through this module, and no other.
            view = tokens.view_as(tokens)
            args = tuple(view if item is tokens else item for item in args)
            kwargs = {key: view if item is tokens else item for key, item in kwargs.items()}
        arguments = map_tensors(lambda tensor: self._activation(tensor).value, Inputs(args, kwargs))
        parent = self.open_calls[-1][0] if self.open_calls else None
        call = ModuleCall(name, module, parent, arguments, self._main_activation((args, kwargs)))
        self.open_calls.append((call, len(self.interceptor.draws)))
        self.events.append(Event(call, is_return=False))
        return Inputs(args, kwargs) if self.with_gradients else None

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        call, draws_before = self.open_calls.pop()
        while call.module is not module:  # a child raised, and this module caught it
            call, draws_before = self.open_calls.pop()
        call.output, call.draws = self._main_activation(output), self.interceptor.draws[draws_before:]
        self.events.append(Event(call, is_return=True))

    def _main_activation(self, value: Any) -> Activation | None:
        return None if (tensor := first_float(value)) is None else self._activation(tensor)

    def _activation(self, tensor: Tensor) -> Activation:
        known = self._activations.get(id(tensor))
        if known and known.node and not known.was_overwritten:
            return known
        found = self._activations[id(tensor)] = Activation(tensor, tensor.detach().clone(), tensor.grad_fn)
        if self.with_gradients and found.node:
            tensor.register_hook(partial(setattr, found, "gradient"))
        return found


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside DDP, whose own forward would wait for the other ranks."""
    wrappers = nn.parallel.DistributedDataParallel | nn.DataParallel
    return model.module if isinstance(model, wrappers) else model
