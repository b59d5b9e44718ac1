"""The exponential moving average (EMA) of a model's weights."""

from timm.utils import ModelEmaV3
from torch import nn


class WeightAverage(ModelEmaV3):
    """timm's EMA with Adam's bias correction, so that the weights before the first step have no share in it.

    Attributes:
        steps: The updates so far. With infinitely many, nothing is corrected.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        # Going by the state dict, as it does for buffers, timm would average a shared weight once per key.
        has_shared = len(dict(model.named_parameters(remove_duplicate=False))) > len(list(model.parameters()))
        super().__init__(model, decay, exclude_buffers=has_shared)
        self.requires_grad_(False)
        self.steps: float = 0

    def update(self, model: nn.Module, step: int | None = None) -> None:
        self.steps += 1
        super().update(model)

    def get_decay(self, step: int | None = None) -> float:
        if self.decay == 1:
            return 1 - 1 / self.steps
        return 1 - (1 - self.decay) / (1 - self.decay**self.steps)
