"""The dry run: one small pass before the real ones, to see what attention really runs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vitmask.attention.adapter import Adapter
from vitmask.attention.call import Call
from vitmask.attention.inspection import kernel_behind
from vitmask.attention.swap import observing
from vitmask.data.pipeline.normalizing import Images
from vitmask.errors import AttentionError, ConfigError
from vitmask.numerics import gradient_report
from vitmask.numerics.differentiate import WrongShapeError, require_shape
from vitmask.numerics.precision import autocast_to
from vitmask.training.module import ViTClassifier


@dataclass(frozen=True)
class DryRun:
    """What the pass showed."""

    kernels: dict[str, str]  # for each site that was reached
    tokens: int
    unused: list[str]  # parameters that got no gradient

    @property
    def kernel(self) -> str:
        return " and ".join(dict.fromkeys(self.kernels.values()))

    def summary(self) -> str:
        return f"at {len(self.kernels)} site{'s' * (len(self.kernels) > 1)} ({self.kernel} kernel)"

    def record(self) -> dict[str, object]:
        return {"sites": list(self.kernels), "kernel": self.kernel, "kernel_by_site": self.kernels}


def dry_run(module: ViTClassifier, images: Images, classes: int, dtype: torch.dtype) -> DryRun:
    """Run `images` forward, and in training mode backward too. The model is left as it was found."""
    kernels, lengths = {}, []

    def observe(site: str, backend: Adapter, call: Call) -> Tensor:
        output = backend(call)
        try:
            require_shape(output, torch.Size([*call.query.shape[:-1], call.value.shape[-1]]))
        except WrongShapeError as error:
            raise AttentionError(f"{backend.name}() does not fit {site}. {error}") from None
        kernels[site] = kernel_behind(output, call) or ("math" if backend.name == "sdpa" else "python")
        lengths.append(call.key.shape[-2])
        return output

    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    with torch.enable_grad(), observing(module.model, observe):
        with autocast_to(module.device, dtype):
            logits = module(images)
        if module.training:
            logits.sum().backward()
    unused = gradient_report(module.model).missing
    module.zero_grad()
    for buffer, before in buffers:
        buffer.copy_(before)
    if logits.shape[1:] != (classes,):
        raise ConfigError(
            f"The model returns shape {tuple(logits.shape)}, not logits of shape (images, {classes}). "
            "End it in a classifier with num_classes outputs."
        )
    if not kernels:
        raise AttentionError(
            "The model ran without reaching any attention site. Choose a ViT for model.name."
        )
    return DryRun(kernels, max(lengths), unused)
