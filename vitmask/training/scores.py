"""How logits are scored against labels: the training loss, and a validation's loss and accuracies."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vitmask.data.batches import FILLER, Labels, MixedLabels


def training_loss(logits: Tensor, labels: Labels, smoothing: float) -> Tensor:
    """Cross-entropy with label smoothing. A mixed image counts against both of its labels."""

    def against(classes: Tensor) -> Tensor:
        return F.cross_entropy(
            logits, classes, reduction="none", label_smoothing=smoothing, ignore_index=FILLER
        )

    if isinstance(labels, MixedLabels):
        return against(labels.own).lerp(against(labels.partner), labels.share).mean()
    return against(labels).mean()


def score_sums(logits: Tensor, labels: Tensor) -> Tensor:
    """Loss, top-1 hits, top-5 hits and count, summed over the real images."""
    loss = F.cross_entropy(logits, labels, reduction="none", ignore_index=FILLER)
    top1 = logits.argmax(1) == labels
    top5 = (logits.topk(min(5, logits.shape[1])).indices == labels[:, None]).any(1) | top1
    widest = torch.float32 if logits.is_mps else torch.float64
    return torch.stack([column.to(widest).sum() for column in (loss, top1, top5, labels != FILLER)])


def scores_from(sums: list[list[float]], prefix: str = "val/") -> dict[str, float]:
    """The mean loss, the accuracies in per cent and the count, from every rank's `score_sums`."""
    loss, top1, top5, count = map(sum, zip(*sums, strict=True))
    scores = {
        "loss": loss / count,
        "top1": 100 * top1 / count,
        "top5": 100 * top5 / count,
        "count": round(count),
    }
    return {prefix + name: value for name, value in scores.items()}


def describe_scores(scores: dict[str, float]) -> str:
    if "val/top1" not in scores:
        return "no validation was asked for"
    accuracy = f"top-1 {scores['val/top1']:.2f}%, top-5 {scores['val/top5']:.2f}%"
    return f"{accuracy}, loss {scores['val/loss']:.4f} on {scores['val/count']:,} validation images"
