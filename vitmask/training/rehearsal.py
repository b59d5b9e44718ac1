"""One small pass before the real ones, to see what attention really runs."""

from dataclasses import dataclass

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from vitmask.attention.contract import Adapter, Call
from vitmask.attention.inspection import kernel_behind
from vitmask.attention.routing import observing
from vitmask.data.batches import Batch
from vitmask.errors import AttentionError
from vitmask.numerics import gradient_report
from vitmask.numerics.oracle import WrongShapeError, require_shape
from vitmask.numerics.probes import autocast_to
from vitmask.training.classifier import Classifier


@dataclass(frozen=True)
class Rehearsal:
    kernels: dict[str, str]  # for each site that was reached
    tokens: int
    unused: list[str]  # parameters that got no gradient

    @property
    def kernel(self) -> str:
        return " and ".join(dict.fromkeys(self.kernels.values()))

    def summary(self) -> str:
        return f"at {len(self.kernels)} sites ({self.kernel} kernel)"

    def record(self) -> dict[str, object]:
        return {"sites": list(self.kernels), "kernel": self.kernel, "kernel_by_site": self.kernels}


def rehearse(classifier: Classifier, batch: Batch, dtype: torch.dtype) -> Rehearsal:
    """It leaves the model as it found it."""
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

    device = classifier.scale.device
    buffers = [(buffer, buffer.clone()) for buffer in classifier.buffers()]
    with torch.enable_grad(), observing(classifier.network, observe):
        with autocast_to(device, dtype):
            logits = classifier(move_data_to_device(batch, device))
        if classifier.training:
            logits.sum().backward()
    unused = gradient_report(classifier.network).missing
    classifier.zero_grad()
    for buffer, before in buffers:
        buffer.copy_(before)
    if not kernels:
        raise AttentionError(
            "The model ran without reaching any attention site. Choose a ViT for model.name."
        )
    return Rehearsal(kernels, max(lengths), unused)
