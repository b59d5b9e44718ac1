"""Turn a NaN into an error that says where it came from. Every rank replays its own images."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor, nn

from vitmask.distributed.ranks import Ranks
from vitmask.errors import NonFiniteError
from vitmask.numerics.nan_trace import locate_non_finite
from vitmask.numerics.precision import autocast_to
from vitmask.training.datamodule import ImageDataModule
from vitmask.training.metrics import score_sums
from vitmask.training.module import ViTClassifier

_NOT_REPEATED = (
    "The same images were finite when run again, so it may be an overflow of the sum or a flaky kernel."
)


def failed_step(
    module: ViTClassifier, data: ImageDataModule, ranks: Ranks, step: int, what: str
) -> NonFiniteError:
    accumulate = data.training.accumulate

    def loss(part: int) -> Tensor:
        batch = data.on_device(data.training[(step - 1) * accumulate + part])
        with autocast_to(ranks.device, ranks.hardware.dtype):
            return module.loss(batch, step - 1, part)

    return _explained(module.model, (partial(loss, part) for part in range(accumulate)), ranks, step, what)


def failed_validation(
    module: ViTClassifier, data: ImageDataModule, ranks: Ranks, step: int
) -> NonFiniteError:
    def loss(number: int) -> Tensor:
        images, labels = data.on_device(data.validation[number])
        with torch.no_grad(), autocast_to(ranks.device, ranks.hardware.dtype):
            return score_sums(module(images), labels)[0]

    passes = (partial(loss, number) for number in range(len(data.validation)))
    return _explained(module.model.eval(), passes, ranks, step, "validation loss")


def _explained(
    model: nn.Module, passes: Iterable[Callable[[], Tensor]], ranks: Ranks, step: int, what: str
) -> NonFiniteError:
    own = next(filter(None, (locate_non_finite(model, run) for run in passes)), None)
    layer, explanation = next(filter(None, ranks.gather(own)), None) or (None, _NOT_REPEATED)
    return NonFiniteError(f"The {what} is not finite at step {step}. {explanation}", step, layer)
