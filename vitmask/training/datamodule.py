"""This rank's share of every batch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from lightning import LightningDataModule

from vitmask.data.batches import Batch, Batches
from vitmask.data.loader import BatchLoader
from vitmask.data.order import Order
from vitmask.errors import DataError
from vitmask.processes import usable_cores
from vitmask.settings import Settings
from vitmask.training.plan import Plan
from vitmask.training.ranks import Ranks

_MAX_WORKERS = 12


@dataclass(frozen=True)
class TrainingShare:
    """A step's batch is cut by rank, then by accumulation. Number n is part n % accumulate of its step."""

    batches: Batches
    order: Order
    rank: int
    world: int
    accumulate: int

    def __call__(self, number: int) -> Batch:
        step, part = divmod(number, self.accumulate)
        size = self.order.batch_size // (self.world * self.accumulate)
        start = (self.rank * self.accumulate + part) * size
        return self.batches.for_training(self.order, step, range(start, start + size))

    def first_images(self, step: int, count: int) -> Batch:
        """The same on every rank, and never more than fits in one pass."""
        count = min(count, self.order.batch_size // (self.world * self.accumulate))
        return self.batches.for_training(self.order, step, range(count))


@dataclass(frozen=True)
class ValidationShare:
    """Ranks take batches in turn. All take as many, and one that has run out gets a filler."""

    batches: Batches
    rank: int
    world: int
    size: int

    @classmethod
    def of(cls, batches: Batches, settings: Settings, ranks: Ranks) -> "ValidationShare":
        size = settings.data.batch_size // (ranks.world * settings.trainer.accumulate_grad_batches)
        return cls(batches, ranks.rank, ranks.world, max(size, 1))

    def __len__(self) -> int:
        return -(-len(self.batches.split.labels) // (self.size * self.world))

    def __call__(self, number: int) -> Batch:
        return self.batches.for_evaluation(self.indices(number))

    def indices(self, number: int) -> range:
        start = (number * self.world + self.rank) * self.size
        return range(start, min(start + self.size, len(self.batches.split.labels)))


class ImageData(LightningDataModule):
    """To Lightning, an epoch is the stretch from the current step to the next validation."""

    def __init__(
        self,
        training: TrainingShare,
        validation: ValidationShare,
        plan: Plan,
        step: Callable[[], int],
        workers: int,
        pin: bool,
    ) -> None:
        super().__init__()
        self.training, self.validation, self.plan = training, validation, plan
        self.step, self.workers, self.pin = step, workers, pin

    def train_dataloader(self) -> BatchLoader:
        return BatchLoader(self.training, _Stretch(self), self.workers, self.pin)

    def val_dataloader(self) -> BatchLoader:
        batches = len(self.validation)
        return BatchLoader(self.validation, range(batches), min(self.workers, batches), self.pin)


@dataclass(frozen=True)
class _Stretch:
    """It has no length, which Lightning would read once and keep."""

    data: ImageData

    def __iter__(self) -> Iterator[int]:
        step, accumulate = self.data.step(), self.data.training.accumulate
        return iter(range(step * accumulate, self.data.plan.next_validation(step) * accumulate))


def loader_workers(settings: Settings, ranks: Ranks) -> int:
    if settings.data.workers is not None:
        return settings.data.workers
    # On a CPU the model wants every core, and takes far longer over an image than the loader does.
    if settings.data.root is None or ranks.device.type == "cpu":
        return 0
    return min(_MAX_WORKERS, max(1, usable_cores() // ranks.hardware.per_node - 1))


def require_readable(batch: Batch) -> None:
    for name, reason in (batch.unreadable or {}).items():
        raise DataError(f"Cannot read the validation image {name}: {reason}. Restore it or remove it.")
