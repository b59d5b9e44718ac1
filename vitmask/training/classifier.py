"""A timm network together with what turns a loader's batch into its logits and loss."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitmask.data.batches import FILLER, Batch
from vitmask.data.transforms import Patching, Preprocessing
from vitmask.models.native import native_input


class Classifier(nn.Module):
    scale: Tensor
    shift: Tensor

    def __init__(
        self, network: nn.Module, preprocessing: Preprocessing, patching: Patching | None, mask_queries: bool
    ) -> None:
        super().__init__()
        self.network, self.mask_queries = network, mask_queries
        self.prefix_tokens: int = getattr(network, "num_prefix_tokens", 0)
        # Repeated along a row of pixels, because broadcasting over a last axis of 3 is slow.
        pixels_in_row = patching.size**2 if patching else preprocessing.size[1]
        mean, std = (
            torch.tensor(values).repeat(pixels_in_row) for values in (preprocessing.mean, preprocessing.std)
        )
        self.register_buffer("scale", 1 / (255 * std), persistent=False)
        self.register_buffer("shift", -mean / std, persistent=False)

    def forward(self, batch: Batch, network: Callable[[Any], Tensor] | None = None) -> Tensor:
        """`network` stands in for our own, as its compiled or averaged form does."""
        network = self.network if network is None else network
        pixels = batch.pixels.float() if batch.mix is None else batch.mix.apply(batch.pixels.float())
        pixels.flatten(2).mul_(self.scale).add_(self.shift)
        if batch.coordinates is None or batch.valid is None:
            return network(pixels.permute(0, 3, 1, 2)).float()
        options = {"prefix_tokens": self.prefix_tokens, "mask_queries": self.mask_queries}
        return network(native_input(pixels, batch.coordinates, batch.valid, **options)).float()  # type: ignore[arg-type]


def training_loss(logits: Tensor, batch: Batch, smoothing: float) -> Tensor:
    def against(labels: Tensor) -> Tensor:
        return F.cross_entropy(
            logits, labels, reduction="none", label_smoothing=smoothing, ignore_index=FILLER
        )

    own = against(batch.labels[: len(logits)])
    return (
        own if batch.mix is None else own.lerp(against(batch.labels[batch.mix.partner]), batch.mix.share)
    ).mean()


def score_sums(logits: Tensor, labels: Tensor) -> Tensor:
    """Loss, top-1 hits, top-5 hits and count, summed over the real images."""
    loss = F.cross_entropy(logits, labels, reduction="none", ignore_index=FILLER)
    top1 = logits.argmax(1) == labels
    top5 = (logits.topk(min(5, logits.shape[1])).indices == labels[:, None]).any(1) | top1
    return torch.stack([column.double().sum() for column in (loss, top1, top5, labels != FILLER)])


def scores_from(sums: list[list[float]], prefix: str = "val/") -> dict[str, float]:
    """From every rank's `score_sums`."""
    loss, top1, top5, count = map(sum, zip(*sums, strict=True))
    scores = {
        "loss": loss / count,
        "top1": 100 * top1 / count,
        "top5": 100 * top5 / count,
        "count": round(count),
    }
    return {prefix + name: value for name, value in scores.items()}


def describe_scores(scores: dict[str, float]) -> str:
    accuracy = f"top-1 {scores['val/top1']:.2f}%, top-5 {scores['val/top5']:.2f}%"
    return f"{accuracy}, loss {scores['val/loss']:.4f} on {scores['val/count']:,} validation images"
