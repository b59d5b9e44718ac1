"""`Replay`: a training pass that can be run again, to probe it, trace its NaN, or note how a run began."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vitmask.attention._compat import map_tensors, tensors_in
from vitmask.attention.sites import contains, is_in_backend, select_sites
from vitmask.attention.swap import extra_losses
from vitmask.errors import AttentionError
from vitmask.numerics.nan_trace import Origin, locate_non_finite
from vitmask.numerics.precision import autocast_to, keeping_modes, reseed, without_side_effects, without_tf32
from vitmask.numerics.probes import Measurement, probe

_OUTPUTS_KEPT = 64


class FirstPass(NamedTuple):
    """The evidence that two runs began alike."""

    fingerprint: str  # of the inputs and the weights, less a backend's own. It ignores their names
    layout: str  # a digest of the weights' names and shapes
    weights: str  # a digest of their values, which tells them apart exactly where the layout is the same
    output: list[float] | None
    classes: int | None


@dataclass(frozen=True)
class Replay:
    """A model and one batch. Running it changes no weight, gradient or random state."""

    model: nn.Module
    inputs: Any  # tensors, in any nesting
    forward: Callable[[Any], Any]  # from those inputs to the model's output
    loss: Callable[[Any], Tensor | None]  # from that output; None if the loss is not known
    dtype: torch.dtype  # of autocast, or float32
    compiler: str | None = None  # the `torch.compile` backend through which probes run the attention
    repeats_dropout: bool = False  # whether `forward` draws as training did. If not, it runs in eval mode

    def probe(self) -> dict[str, Measurement]:
        """Each attention site's error against float64."""
        with self._aside(in_eval=False):
            reseed(self._device)  # so that attention dropout draws alike, also after a resume
            return probe(self.model, self._output, self.dtype, loss=self.loss, compiler=self.compiler)

    def trace(self) -> Origin | None:
        """Where this pass first gives a NaN or an infinity, if it does."""
        extra: dict[str, Tensor] = {}

        def loss() -> Any:
            with autocast_to(self._device, self.dtype):
                value = self.loss(output := self._output())
            extra.update(extra_losses(self.model))
            return sum(tensor.sum() for tensor in tensors_in(output)) if value is None else value

        with ExitStack() as stack, self._aside(in_eval=not self.repeats_dropout), torch.enable_grad():
            for parameter in self.model.parameters():
                stack.callback(setattr, parameter, "grad", parameter.grad)
            origin = locate_non_finite(self.model, loss)
        if origin and any(tensor.isnan().any() for tensor in tensors_in(self.inputs)):
            return origin._replace(cause="bad_batch")
        if origin is None or origin.place == "loss":
            spoilt = (Origin("extra_loss", {"name": name}) for name in extra if not extra[name].isfinite())
            return next(spoilt, origin)
        return origin

    def first_pass(self) -> FirstPass:
        """A fingerprint of the weights and the inputs, and the first numbers of the output in eval mode."""
        features: list[Tensor] = []

        def keep_input(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            features[:] = inputs[:1]

        with ExitStack() as stack, self._aside(in_eval=True), torch.no_grad(), without_tf32():
            for layer in self.model.modules():
                if isinstance(layer, nn.Linear):
                    stack.enter_context(layer.register_forward_pre_hook(keep_input))
            with autocast_to(self._device, self.dtype):
                logits = logits_in(self._output())
        # A head that starts at zero gives the same output whatever lies below it, so its input stands in.
        is_blank = logits is None or bool((logits == logits.flatten()[0]).all())
        shown = next(iter(features), None) if is_blank else logits
        weights = [weight for name, weight in self.model.named_parameters() if not is_in_backend(name)]
        energy = sum(
            each.data.cpu().double().square().sum().item() for each in weights + tensors_in(self.inputs)
        )
        state = own_state(self.model)
        return FirstPass(
            _short_hash(f"{energy:.11e}"),
            _short_hash(repr([(name, *tensor.shape) for name, tensor in state.items()])),
            digest_of(state.values()),
            None if shown is None else shown.flatten()[:_OUTPUTS_KEPT].tolist(),
            logits.shape[1] if logits is not None and logits.ndim == 2 else None,
        )

    @property
    def _device(self) -> torch.device:
        return next(self.model.parameters()).device

    def _output(self) -> Any:
        return self.forward(map_tensors(torch.clone, self.inputs))  # a model may write to its inputs

    @contextmanager
    def _aside(self, *, in_eval: bool) -> Iterator[None]:
        with without_side_effects(self._device), keeping_modes(self.model):
            if in_eval:
                self.model.eval()
            yield


def own_state(model: nn.Module) -> dict[str, Tensor]:
    """A model's weights and buffers, less those of a backend."""
    state = model.state_dict().items()
    return {name: value for name, value in state if isinstance(value, Tensor) and not is_in_backend(name)}


def digest_of(tensors: Iterable[Tensor]) -> str:
    """A hash that changes with any bit of the tensors, and not with their order."""
    flat = (each.detach().cpu().to_dense().flatten().repeat(1) for each in tensors)  # each with a stride of 1
    digests = sorted(hashlib.sha256(each.view(torch.uint8).numpy().data).hexdigest() for each in flat)
    return _short_hash("".join(digests))


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def unreached_sites(model: nn.Module, reached: Collection[str]) -> list[str]:
    """The modules that look like attention, but made no call that probes could measure."""
    try:
        found, _ = select_sites(model, None)
    except AttentionError:  # it has none
        return []
    return [site for site in found if not any(contains(site, name) for name in reached)]


def logits_in(output: Any) -> Tensor | None:
    """The tensor in a model's output that its loss is most likely made of."""
    if isinstance(output, dict):  # Hugging Face's outputs are dicts too
        output = output.get("logits", list(output.values()))
    if isinstance(output, tuple | list):
        output = next((item for item in output if isinstance(item, Tensor) and item.ndim), None)
    return output if isinstance(output, Tensor) and output.is_floating_point() else None
