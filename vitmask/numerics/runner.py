"""`Runner`: a backend taken out of its model, to be run forward and backward on any call.

This is the one place that copies a backend, a call or a context, and that replaces their tensors.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from vitmask.attention._compat import map_tensors
from vitmask.attention.adapter import Adapter
from vitmask.attention.call import Call
from vitmask.attention.context import LEAVE_OUT, Context
from vitmask.errors import AttentionError, VitmaskError
from vitmask.numerics._compat import tensors_by_path, with_tensors_by_path
from vitmask.numerics.precision import HALF, autocast_to, float64_device, reseed, seeded
from vitmask.targets import place_of

# The "output", then the gradient of each input under the name that `Runner.inputs` gives it.
Results = dict[str, Tensor]
INPUT, SHARED, PARAMETER, LOSS = "context.input", "context.shared", "parameter ", "extra loss "
Yardstick = Literal["softmax", "reference", "itself"]  # what a backend is judged against

_FIELDS = {"query": "query", "key": "key", "value": "value", "mask": "attn_mask"}


@dataclass(frozen=True)
class Runner:
    """A backend with its context, and the conditions that it runs under.

    Attributes:
        device: Where the backend runs. If that has no float64, calls and results lie on the CPU.
        autocast: A call in half precision runs under autocast.
        compiler: The `torch.compile` backend that it runs through, if any.
        strided: `differentiate` passes views into one buffer, as timm does.
        bound_parameters: Parameters that a function holds as keyword arguments.
        shared_by_reference: What the reference finds in `context.shared`, if that is not the backend's.
        returns: One of the `side_outputs`, to run and differentiate in place of the output.
    """

    backend: Adapter
    device: torch.device
    autocast: bool = False
    compiler: str | None = None
    strided: bool = False
    bound_parameters: Mapping[str, Tensor] | None = None
    shared_by_reference: Mapping[Any, Any] | None = None
    returns: str | None = None

    @property
    def context(self) -> Context | None:
        return self.backend.context

    @property
    def yardstick(self) -> Yardstick:
        return yardstick_of(self.backend.variant, self.backend.reference)

    @property
    def operands(self) -> tuple[str, ...]:
        """Which of query, key and value it reads. A whole module's input is in the value's place."""
        return ("value",) if self.backend.is_whole_module else ("query", "key", "value")

    def describe(self, part: str) -> str:
        """A key of `Results` as it reads after "the"."""
        return describe_part("input" if self.backend.is_whole_module and part == "value" else part)

    def __call__(self, call: Call) -> Tensor:
        if self.returns is not None:
            return self.side_outputs(call)[self.returns]
        return self.in_context(call, self.fresh_context())

    def fresh_context(self) -> Context | None:
        """A context for one call, which may change anything in it."""
        if self.context is None:
            return None
        context = self.context.replica()
        context.shared = map_tensors(torch.clone, context.shared)
        return context

    def in_context(self, call: Call, context: Context | None) -> Tensor:
        """The output of a call that leaves its mark on `context`."""
        dtype, moved = call.value.dtype, on_device(call, self.device)
        run = _run if self.compiler is None else torch.compile(_run, backend=self.compiler, dynamic=False)
        with autocast_to(self.device, dtype) if self.autocast and dtype in HALF else nullcontext():
            output = run(self.backend, moved, context)
        for original, given in zip(call, moved, strict=True):
            if isinstance(original, Tensor) and isinstance(given, Tensor) and given is not original:
                original.data.copy_(given)  # so that a change in place still shows
        return output.to(call.query.device) if isinstance(output, Tensor) else output

    def side_outputs(self, call: Call) -> dict[str, Tensor]:
        """What a call gives beside its output: its extra losses, and the tensors that it shares."""
        if (context := self.fresh_context()) is None or not self.backend.takes_context:
            return {}
        before = shared_tensors(context.shared)
        self.in_context(call, context)
        found = {LOSS + name: loss for name, loss in context.losses.items()}
        found |= {
            name: new for name, new in shared_tensors(context.shared).items() if new is not before.get(name)
        }
        return {name: tensor.to(call.query.device) for name, tensor in found.items()}

    @torch.no_grad()
    def output(self, call: Call) -> Tensor:
        """The output for a copy of the call, with the same random numbers each time."""
        reseed(self.device)
        return self(call.cloned())

    def differentiate(
        self,
        call: Call,
        upstream: Tensor | None = None,
        *,
        seed: int = 0,
        after_forward: Callable[[Call], object] = lambda call: None,
    ) -> Results:
        """The output and every gradient, for a copy of the call. A missing gradient counts as zero."""
        upstream = random_upstream(call) if upstream is None else upstream
        lay_out = _strided if self.strided else torch.clone
        inputs = self.inputs(call)
        copies = {part: inputs[part].detach().requires_grad_() for part in inputs if not is_parameter(part)}
        leaves = inputs | copies
        reseed(self.device, seed)
        with torch.enable_grad(), self.with_inputs(call, copies) as (runner, call):
            mask = None if call.attn_mask is None else call.attn_mask.clone()
            call = Call(lay_out(call.query), lay_out(call.key), lay_out(call.value), mask, *call[4:])
            output = runner(call)
            after_forward(call)
        require_shape(output, upstream.shape, self.backend)
        grads = [torch.zeros_like(leaf) for leaf in leaves.values()]
        if output.requires_grad:
            # Up to torch 2.13, cuDNN's attention assumes the strides of the first upstream gradient it saw.
            upstream = lay_out(torch.empty_like(output).copy_(upstream))
            grads = list(torch.autograd.grad(output, list(leaves.values()), upstream, materialize_grads=True))
        grads = [grad.to(output.device) for grad in grads]
        return {"output": output.detach(), **dict(zip(leaves, grads, strict=True))}

    def parameters(self) -> dict[str, Tensor]:
        """The backend's trainable parameters, named as in `Results`."""
        own = self.bound_parameters or self.backend.parameters()
        return {PARAMETER + name: parameter for name, parameter in own.items()}

    def inputs(self, call: Call) -> dict[str, Tensor]:
        """Every tensor that gets a gradient: query, key, value, a learned mask, parameters, the context's."""
        inputs = {part: getattr(call, part) for part in self.operands}
        if call.attn_mask is not None and call.attn_mask.requires_grad:
            inputs["mask"] = call.attn_mask
        inputs |= self.parameters()
        if self.backend.takes_context and self.context:
            inputs |= {} if self.context.given_input is None else {INPUT: self.context.given_input}
            inputs |= {
                name: each for name, each in shared_tensors(self.context.shared).items() if each.requires_grad
            }
        return inputs

    @contextmanager
    def with_inputs(self, call: Call, inputs: Mapping[str, Tensor]) -> Iterator[tuple["Runner", Call]]:
        """This runner and the call with some inputs replaced. Parameters get their values back afterwards."""
        fields: dict[str, Any] = {field: inputs[part] for part, field in _FIELDS.items() if part in inputs}
        runner = self
        if self.context is not None:
            context = self.context.with_input(inputs.get(INPUT, self.context.given_input))
            context.shared = with_tensors_by_path(context.shared, SHARED, inputs)
            runner = replace(self, backend=self.backend.in_context(context))
        with ExitStack() as undo:
            for part in filter(is_parameter, inputs):
                parameter = self.parameters()[part]
                undo.callback(setattr, parameter, "data", parameter.data)
                parameter.data = inputs[part]
            yield runner, call._replace(**fields)

    def copy(self, dtype: torch.dtype | None = None) -> "Runner":
        """An uncompiled runner with parameters and a context of its own, in `dtype`."""
        device = float64_device(self.device) if dtype == torch.float64 else self.device
        backend = isolated(self.backend, device, dtype)
        if backend.module is not None and self.backend.module is not None:
            backend.module.train(self.backend.module.training)
        return Runner(backend, device, self.autocast, shared_by_reference=self.shared_by_reference)

    def widest_copy(self, call: Call) -> tuple["Runner", Call]:
        """Copies of this runner and the call in float64, or in float32 if the backend cannot run in that."""
        try:
            (wide := self.copy(torch.float64)).output(call.to(torch.float64))
            return wide, call.to(torch.float64)
        except Exception:
            return self.copy(torch.float32), call.to(torch.float32)


def isolated(backend: Adapter, device: torch.device, dtype: torch.dtype | None = None) -> Adapter:
    """A copy of a backend and of its context, in eval mode and outside the graph."""
    twin = backend.in_context(None).isolated_copy()
    if twin.module is not None:
        twin.module.to(device).to(dtype)
    return twin.in_context(backend.context and backend.context.replica(copier(device, dtype)))


def copier(device: torch.device, dtype: torch.dtype | None = None) -> Callable[[Tensor], Tensor]:
    """A function that copies a tensor out of its graph. The copy asks for a gradient if the tensor did."""

    def copied(tensor: Tensor) -> Tensor:
        copy = tensor.detach().to(device, copy=True)
        return copy.to(dtype).requires_grad_(tensor.requires_grad) if tensor.is_floating_point() else copy

    return copied


def shared_tensors(shared: Mapping[Any, Any]) -> dict[str, Tensor]:
    """The floating-point tensors in `context.shared`, named as in `Results`."""
    return {
        name: tensor for name, tensor in tensors_by_path(shared, SHARED).items() if tensor.is_floating_point()
    }


def yardstick_of(variant: bool, reference: object) -> Yardstick:
    return "reference" if reference is not None else "itself" if variant else "softmax"


def is_parameter(part: str) -> bool:
    return part.startswith(PARAMETER)


def describe_part(part: str) -> str:
    """A key of `Results` as it reads after "the"."""
    if is_parameter(part):
        return f"gradient of the {part}"
    if part.startswith(SHARED):
        return f"gradient into {part}"
    return part if part == "output" else f"{part} gradient"


def random_upstream(call: Call) -> Tensor:
    """An upstream gradient whose values every dtype holds exactly."""
    batch = torch.broadcast_shapes(*(tensor.shape[:-2] for tensor in call.with_repeated_heads()[:3]))
    noise = torch.randn(*batch, call.query.shape[-2], call.value.shape[-1], generator=seeded(), device="cpu")
    return noise.bfloat16().half().to(call.query.device, torch.float32)


def on_device(call: Call, device: torch.device) -> Call:
    return Call._make(item.to(device) if isinstance(item, Tensor) else item for item in call)


def _run(backend: Adapter, call: Call, context: Context | None) -> Tensor:
    return backend(call, context)


def _strided(tensor: Tensor) -> Tensor:
    """The same values as a view into a (B, N, 2, H, E) buffer."""
    return torch.stack([tensor.transpose(1, 2)] * 2, dim=2)[:, :, 0].transpose(1, 2)


class WrongShapeError(Exception):
    """The backend returned something other than a tensor of the output's shape."""


def require_shape(output: object, shape: torch.Size, backend: Adapter) -> None:
    if not isinstance(output, Tensor):
        raise WrongShapeError(f"It returns a {type(output).__name__}. Return the output tensor alone.")
    if output.shape != shape:
        if backend.is_whole_module:  # it never sees the axis of the heads
            output, shape = output[:, 0], shape[:1] + shape[2:]
        swapped = output.ndim == 4 and output.transpose(1, 2).shape == shape
        raise WrongShapeError(
            f"It returns shape {tuple(output.shape)} in place of {tuple(shape)}"
            + (": the head and token axes are swapped." if swapped else ".")
        )


def first_call(site: str, backend: Adapter, call: Call) -> Tensor:
    """`backend(call)`, with a mistake in the user's code turned into a few lines that name it."""
    try:
        output = backend(call)
        require_shape(output, torch.Size([*call.query.shape[:-1], call.value.shape[-1]]), backend)
    except (VitmaskError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        what = str(error) if isinstance(error, WrongShapeError) else f"{type(error).__name__}: {error}"
        is_square = call.query.shape[-2] == call.key.shape[-2]
        query, key = tuple(call.query.shape), tuple(call.key.shape)
        given = f"query {query} and key {key}, as (batch, heads, tokens, width)"
        if backend.is_whole_module:
            given = f"{tuple(call.value[:, 0].shape)}, as (batch, tokens, width)"
        raise AttentionError(
            f"{backend.name}() does not fit {site}{place_of(error)}. {what}\nIt was given {given}. "
            + ("Fix it there." if is_square else f"That site pools or cross-attends: fix it, or {LEAVE_OUT}.")
        ) from error
    return output


def detached(call: Call) -> Call:
    """A copy outside the graph. A learned bias still asks for its gradient, which can change the kernel."""
    with torch.no_grad():
        copy = call.cloned()
    if copy.attn_mask is not None and call.attn_mask is not None:
        copy.attn_mask.requires_grad_(call.attn_mask.requires_grad)
    return copy
