"""Turn a NaN into an error that says where it came from. Every rank replays its own images."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from vitmask.errors import NonFiniteError
from vitmask.numerics.origin import locate_non_finite
from vitmask.numerics.probes import autocast_to
from vitmask.training.classifier import Classifier, score_sums
from vitmask.training.datamodule import TrainingShare, ValidationShare
from vitmask.training.module import ViTModule
from vitmask.training.ranks import Ranks

_NOT_REPEATED = (
    "The same images were finite when run again, so it may be an overflow of the sum or a flaky kernel."
)


def failed_step(
    module: ViTModule, share: TrainingShare, ranks: Ranks, step: int, what: str
) -> NonFiniteError:
    def loss(part: int) -> Tensor:
        batch = move_data_to_device(share((step - 1) * share.accumulate + part), ranks.device)
        with autocast_to(ranks.device, ranks.hardware.dtype):
            return module.loss(batch, step - 1, part)

    passes = (partial(loss, part) for part in range(share.accumulate))
    return _explained(module.classifier, passes, ranks, step, what)


def failed_validation(
    classifier: Classifier, share: ValidationShare, ranks: Ranks, step: int
) -> NonFiniteError:
    def loss(number: int) -> Tensor:
        batch = move_data_to_device(share(number), ranks.device)
        with torch.no_grad(), autocast_to(ranks.device, ranks.hardware.dtype):
            return score_sums(classifier(batch), batch.labels)[0]

    passes = (partial(loss, number) for number in range(len(share)))
    return _explained(classifier.eval(), passes, ranks, step, "validation loss")


def _explained(
    classifier: Classifier, passes: Iterable[Callable[[], Tensor]], ranks: Ranks, step: int, what: str
) -> NonFiniteError:
    own = next(filter(None, (locate_non_finite(classifier.network, run) for run in passes)), None)
    module, explanation = next(filter(None, ranks.gather(own)), None) or (None, _NOT_REPEATED)
    return NonFiniteError(f"The {what} is not finite at step {step}. {explanation}", step, module)
