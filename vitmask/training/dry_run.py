"""The dry run: one small pass before the real ones, to see what attention really runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from vitmask.attention.adapter import Adapter
from vitmask.attention.call import Call
from vitmask.attention.inspection import kernel_name, parameters_behind
from vitmask.attention.swap import observing
from vitmask.data.pipeline.normalizing import Images
from vitmask.errors import AttentionError, ConfigError, VitmaskError
from vitmask.numerics import gradient_report
from vitmask.numerics.differentiate import first_call
from vitmask.numerics.precision import autocast_to
from vitmask.targets import place_of
from vitmask.terminal import some_of, warn
from vitmask.training.module import ViTClassifier
from vitmask.training.setup import Setup


@dataclass(frozen=True)
class DryRun:
    """What the pass showed."""

    kernels: dict[str, str]  # for each site that was reached
    sites: list[str]  # those of them that have the backend; the others have sdpa
    tokens: int
    unused: list[str]  # parameters that got no gradient
    buffers_change: bool  # as BatchNorm's do

    @property
    def kernel(self) -> str:
        return " and ".join(dict.fromkeys(self.kernels[site] for site in self.sites))

    @property
    def has_second_derivative(self) -> bool:
        return set(self.kernels.values()) <= {"python", "math", "dense"}

    def summary(self) -> str:
        if len(self.sites) < len(self.kernels):
            return f"at {some_of(self.sites)} ({self.kernel} kernel), and sdpa at the other sites"
        return f"at {len(self.kernels)} site{'s' * (len(self.kernels) > 1)} ({self.kernel} kernel)"

    def record(self) -> dict[str, object]:
        return {"sites": self.sites, "kernel": self.kernel, "kernel_by_site": self.kernels}


def dry_run(module: ViTClassifier, images: Images, setup: Setup, dtype: torch.dtype) -> DryRun:
    """Run `images` forward, and in training mode backward too. The model is left as it was found."""
    kernels, lengths, classes = {}, [], setup.head.outputs

    def observe(site: str, backend: Adapter, call: Call) -> Tensor:
        output = first_call(site, backend, call)
        kernels[site] = kernel_name(backend, call, output)
        lengths.append(call.key.shape[-2])
        return output

    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    with torch.enable_grad(), observing(module.model, observe):
        size = setup.data.transform.summary().partition(",")[0]
        with (
            _explained(
                f"The model fails on images of {size}", "If it takes another size, set data.image_size."
            ),
            autocast_to(module.device, dtype),
        ):
            logits = module(images)
        if module.training:
            if strays := parameters_behind(logits) - set(module.model.parameters()):
                warn(
                    f"The attention uses {len(strays)} parameter(s) that the model does not hold, so they "
                    "are neither trained nor saved. Make it an nn.Module class that creates them in __init__."
                )
            with _explained("The backward pass fails", "`vitmask check` tries the attention on its own."):
                logits.sum().backward()
    unused = gradient_report(module.model).missing
    module.zero_grad()
    # BatchNorm may be frozen now and thawed later, and a module may replace a buffer rather than write to it.
    buffers_change = (
        any(getattr(part, "track_running_stats", False) for part in module.modules())
        or list(map(id, module.buffers())) != [id(buffer) for buffer, _ in buffers]
        or not all(torch.equal(buffer, before) for buffer, before in buffers)
    )
    for buffer, before in buffers:
        buffer.copy_(before)
    if logits.shape[1:] != (classes,):
        raise ConfigError(
            f"The model returns shape {tuple(logits.shape)}, not logits of shape (images, {classes}). "
            "End it in a classifier with num_classes outputs."
        )
    if not (sites := [site for site in kernels if site in setup.sites]):
        raise AttentionError(
            "The model ran without reaching any attention site. Choose a ViT for model.name."
        )
    return DryRun(kernels, sites, max(lengths), unused, buffers_change)


@contextmanager
def _explained(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (VitmaskError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise ConfigError(f"{what}{place_of(error)}: {type(error).__name__}: {error}\n{remedy}") from error
