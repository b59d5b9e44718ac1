"""`Runner`: a backend taken out of its model, to be run forward and backward on any call.

This is the one place that copies a backend, a call or a context, and that replaces their tensors.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from vitmask.attention.adapter import Adapter
from vitmask.attention.call import Call
from vitmask.attention.context import LEAVE_OUT, Context
from vitmask.attention.observing import observing
from vitmask.attention.swap import attention_sites
from vitmask.errors import AttentionError, VitmaskError
from vitmask.numerics.precision import HALF, autocast_to, float64_device, keeping_modes, reseed, seeded
from vitmask.targets import place_of

# The "output", then the gradient of each input under the name that `Runner.inputs` gives it.
Results = dict[str, Tensor]
INPUT, PARAMETER = "context.input", "parameter "
Yardstick = Literal["softmax", "reference", "itself"]  # what a backend is judged against
Loss = Callable[[Any], Tensor | None]  # from the model's output

_FIELDS = {"query": "query", "key": "key", "value": "value", "mask": "attn_mask"}
_FLOAT16_LOSS_SCALE = 256.0
# Where a model that was never swapped calls SDPA. It takes a pass to find out.
_SDPA_SITES: WeakKeyDictionary[nn.Module, list[str]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Runner:
    """A backend with its context, and the conditions that it runs under.

    Attributes:
        device: Where the backend runs. If that has no float64, calls and results lie on the CPU.
        autocast: A call in half precision runs under autocast.
        compiler: The `torch.compile` backend that it runs through, if any.
        strided: `differentiate` passes views into one buffer, as timm does.
        bound_parameters: Parameters that a function holds as keyword arguments.
    """

    backend: Adapter
    device: torch.device
    autocast: bool = False
    compiler: str | None = None
    strided: bool = False
    bound_parameters: Mapping[str, Tensor] | None = None

    @property
    def context(self) -> Context | None:
        return self.backend.context

    @property
    def yardstick(self) -> Yardstick:
        return yardstick_of(self.backend.variant, self.backend.reference)

    def __call__(self, call: Call) -> Tensor:
        dtype, moved = call.value.dtype, on_device(call, self.device)
        run = _run if self.compiler is None else torch.compile(_run, backend=self.compiler, dynamic=False)
        with autocast_to(self.device, dtype) if self.autocast and dtype in HALF else nullcontext():
            output = run(self.backend, moved)
        for original, given in zip(call, moved, strict=True):
            if isinstance(original, Tensor) and isinstance(given, Tensor) and given is not original:
                original.data.copy_(given)  # so that a change in place still shows
        return output.to(call.query.device) if isinstance(output, Tensor) else output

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
        require_shape(output, upstream.shape)
        grads = [torch.zeros_like(leaf) for leaf in leaves.values()]
        if output.requires_grad:
            upstream = lay_out(upstream.to(output.dtype))
            grads = list(torch.autograd.grad(output, list(leaves.values()), upstream, materialize_grads=True))
        grads = [grad.to(output.device) for grad in grads]
        return {"output": output.detach(), **dict(zip(leaves, grads, strict=True))}

    def parameters(self) -> dict[str, Tensor]:
        """The backend's trainable parameters, named as in `Results`."""
        own = self.bound_parameters or self.backend.parameters()
        return {PARAMETER + name: parameter for name, parameter in own.items()}

    def inputs(self, call: Call) -> dict[str, Tensor]:
        """Every tensor that gets a gradient: query, key, value, a learned mask, parameters, context.input."""
        inputs = {"query": call.query, "key": call.key, "value": call.value}
        if call.attn_mask is not None and call.attn_mask.requires_grad:
            inputs["mask"] = call.attn_mask
        inputs |= self.parameters()
        if self.backend.takes_context and self.context and self.context.given_input is not None:
            inputs[INPUT] = self.context.given_input
        return inputs

    @contextmanager
    def with_inputs(self, call: Call, inputs: Mapping[str, Tensor]) -> Iterator[tuple["Runner", Call]]:
        """This runner and the call with some inputs replaced. Parameters get their values back afterwards."""
        fields: dict[str, Any] = {field: inputs[part] for part, field in _FIELDS.items() if part in inputs}
        runner = replace(self, backend=_with_input(self.backend, inputs[INPUT])) if INPUT in inputs else self
        with ExitStack() as undo:
            for part in filter(is_parameter, inputs):
                parameter = self.parameters()[part]
                undo.callback(setattr, parameter, "data", parameter.data)
                parameter.data = inputs[part]
            yield runner, call._replace(**fields)

    def copy(self, dtype: torch.dtype | None = None) -> "Runner":
        """An uncompiled runner with parameters and a context of its own, in `dtype`."""
        backend, device = self.backend, float64_device(self.device) if dtype == torch.float64 else self.device
        if device != self.device:
            backend = backend.isolated_copy()
            if backend.module is not None:
                backend.module.to(device)
            if backend.context is not None and backend.context.given_input is not None:
                backend = _with_input(backend, backend.context.input.to(device))
        backend = backend.isolated_copy(dtype)
        if backend.module is not None and self.backend.module is not None:
            backend.module.train(self.backend.module.training)
        return Runner(backend, device, self.autocast)

    def widest_copy(self, call: Call) -> tuple["Runner", Call]:
        """Copies of this runner and the call in float64, or in float32 if the backend cannot run in that."""
        try:
            (wide := self.copy(torch.float64)).output(call.to(torch.float64))
            return wide, call.to(torch.float64)
        except Exception:
            return self.copy(torch.float32), call.to(torch.float32)


def yardstick_of(variant: bool, reference: object) -> Yardstick:
    return "reference" if reference is not None else "itself" if variant else "softmax"


def is_parameter(part: str) -> bool:
    return part.startswith(PARAMETER)


def describe_part(part: str) -> str:
    """A key of `Results` as it reads after "the"."""
    if is_parameter(part):
        return f"gradient of the {part}"
    return part if part == "output" else f"{part} gradient"


def random_upstream(call: Call) -> Tensor:
    """An upstream gradient whose values every dtype holds exactly."""
    batch = torch.broadcast_shapes(*(tensor.shape[:-2] for tensor in call.with_repeated_heads()[:3]))
    noise = torch.randn(*batch, call.query.shape[-2], call.value.shape[-1], generator=seeded(), device="cpu")
    return noise.bfloat16().half().to(call.query.device, torch.float32)


def on_device(call: Call, device: torch.device) -> Call:
    return Call._make(item.to(device) if isinstance(item, Tensor) else item for item in call)


def _run(backend: Adapter, call: Call) -> Tensor:
    return backend(call)


def _with_input(backend: Adapter, tokens: Tensor) -> Adapter:
    assert backend.context is not None
    return backend.in_context(backend.context.with_input(tokens))


def _strided(tensor: Tensor) -> Tensor:
    """The same values as a view into a (B, N, 2, H, E) buffer."""
    return torch.stack([tensor.transpose(1, 2)] * 2, dim=2)[:, :, 0].transpose(1, 2)


class WrongShapeError(Exception):
    """The backend returned something other than a tensor of the output's shape."""


def require_shape(output: object, shape: torch.Size) -> None:
    if not isinstance(output, Tensor):
        raise WrongShapeError(f"It returns a {type(output).__name__}. Return the output tensor alone.")
    if output.shape != shape:
        swapped = output.ndim == 4 and output.transpose(1, 2).shape == shape
        raise WrongShapeError(
            f"It returns shape {tuple(output.shape)} in place of {tuple(shape)}"
            + (": the head and token axes are swapped." if swapped else ".")
        )


def first_call(site: str, backend: Adapter, call: Call) -> Tensor:
    """`backend(call)`, with a mistake in the user's code turned into a few lines that name it."""
    try:
        output = backend(call)
        require_shape(output, torch.Size([*call.query.shape[:-1], call.value.shape[-1]]))
    except (VitmaskError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        what = str(error) if isinstance(error, WrongShapeError) else f"{type(error).__name__}: {error}"
        is_square = call.query.shape[-2] == call.key.shape[-2]
        raise AttentionError(
            f"{backend.name}() does not fit {site}{place_of(error)}. {what}\nIt was given query "
            f"{tuple(call.query.shape)} and key {tuple(call.key.shape)}, as (batch, heads, tokens, width). "
            + ("Fix it there." if is_square else f"That site pools or cross-attends: fix it, or {LEAVE_OUT}.")
        ) from error
    return output


class Captured(NamedTuple):
    """Copies of a site's backend and of its call, and the gradient of its output if there is one."""

    runner: Runner
    call: Call
    upstream: Tensor | None = None


def capture_calls(
    model: nn.Module, forward: Callable[[], Any], dtype: torch.dtype, loss: Loss | None = None
) -> dict[str, Captured]:
    """The call that each site makes in `forward`. The model and its gradients stay as they are.

    The pass is in eval mode, so that no statistics move. With a `loss`, the attention modules alone stay in
    their own mode, so that they pass the dropout that they train with.
    """
    captured: dict[str, Captured] = {}
    outputs: dict[str, Tensor] = {}

    def capture(site: str, backend: Adapter, call: Call) -> Tensor:
        device = call.query.device
        runner = Runner(backend.isolated_copy(), device, torch.is_autocast_enabled(device.type))
        captured.setdefault(site, Captured(runner, detached(call).as_autocast_sees_it()))
        outputs.setdefault(site, output := backend(call).clone())  # checkpointing calls again in backward
        return output.clone()

    device, modules = next(model.parameters()).device, dict(model.named_modules())
    swapped, training = attention_sites(model), {name for name in modules if modules[name].training and loss}
    with keeping_modes(model), observing(model, capture):
        model.eval()
        if training and not swapped and model not in _SDPA_SITES:
            with torch.no_grad(), autocast_to(device, dtype):
                forward()
            _SDPA_SITES[model] = list(captured)
            captured.clear()
            outputs.clear()
        for name in training.intersection(swapped or _SDPA_SITES.get(model, ())):
            modules[name].training = True
        with torch.set_grad_enabled(loss is not None), autocast_to(device, dtype):
            output = forward()
            value = loss(output) if loss else None
        upstream = _gradients(value, outputs, dtype)
    return {site: found._replace(upstream=upstream.get(site)) for site, found in captured.items()}


def detached(call: Call) -> Call:
    """A copy outside the graph. A learned bias still asks for its gradient, which can change the kernel."""
    with torch.no_grad():
        copy = call.cloned()
    if copy.attn_mask is not None and call.attn_mask is not None:
        copy.attn_mask.requires_grad_(call.attn_mask.requires_grad)
    return copy


def _gradients(loss: Tensor | None, outputs: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    outputs = {site: output for site, output in outputs.items() if output.requires_grad}
    if loss is not None and loss.requires_grad and outputs:
        scaled = loss * (_FLOAT16_LOSS_SCALE if dtype == torch.float16 else 1)
        with suppress(RuntimeError):  # reentrant checkpointing refuses autograd.grad
            gradients = torch.autograd.grad(scaled, list(outputs.values()), materialize_grads=True)
            return dict(zip(outputs, gradients, strict=True))
    return {}
