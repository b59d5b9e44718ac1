"""Which images of each batch go to one rank, and to each of its accumulated passes."""

from dataclasses import dataclass

from vitmask.data.pipeline.batches import Batch, Batches
from vitmask.data.pipeline.order import Order


@dataclass(frozen=True)
class TrainingBatches:
    """One rank's training batches, by number. Number n is part n % accumulate of step n // accumulate."""

    batches: Batches
    order: Order
    rank: int
    world: int
    accumulate: int

    @property
    def size(self) -> int:
        return self.order.batch_size // (self.world * self.accumulate)

    def __getitem__(self, number: int) -> Batch:
        step, part = divmod(number, self.accumulate)
        start = (self.rank * self.accumulate + part) * self.size
        return self.batches.for_training(self.order, step, range(start, start + self.size))

    def first_images(self, step: int, count: int) -> Batch:
        """The same on every rank, and never more than fits in one pass."""
        return self.batches.for_training(self.order, step, range(min(count, self.size)))


@dataclass(frozen=True)
class ValidationBatches:
    """One rank's validation batches. All ranks take as many, and one that runs out gets a filler.

    If `images` is fewer than the split has, they are spread through it: its first are often of one class.
    """

    batches: Batches
    images: int
    rank: int
    world: int
    size: int

    def __len__(self) -> int:
        return -(-self.images // (self.size * self.world))

    def __getitem__(self, number: int) -> Batch:
        return self.batches.for_evaluation(self.indices(number))

    def indices(self, number: int) -> list[int]:
        start = (number * self.world + self.rank) * self.size
        total = len(self.batches.split.labels)
        return [place * total // self.images for place in range(start, min(start + self.size, self.images))]
