"""`ImageDataModule`, the Lightning data module: this rank's share of every batch."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from lightning import LightningDataModule
from lightning.pytorch.utilities import move_data_to_device
from torch import nn

from vitmask.data.advice import loading_advice
from vitmask.data.batches import FILLER, Batch, Batches, Images, Labels, Normalizer, Order
from vitmask.data.dataset import Dataset
from vitmask.data.factory import open_dataset
from vitmask.data.loader import BatchLoader, RankResources, TrainingBatches, ValidationBatches
from vitmask.data.memory import KeptSplit, kept_if_it_fits
from vitmask.data.transforms import Transform, choose_preprocessing, with_short_side
from vitmask.distributed.devices import require_even_split
from vitmask.errors import ConfigError, DataError
from vitmask.models.build import stated_input
from vitmask.models.loading import outputs_for_classes
from vitmask.settings import AugmentSettings, DataSettings
from vitmask.settings.keys import DEFAULTS
from vitmask.terminal import some_of, warn

_SHARE_FOR_IMAGES = 0.25  # of a rank's memory, for the decoded images


class ImageDataModule(LightningDataModule):
    """Images for any Trainer, as batches of (images, labels) that are mixed and normalised on the device.

    A step's images depend only on the seed and the step. Preprocessing that is not given follows the model.

    Args:
        source: A folder in any layout that vitmask reads, or a training and a validation torch Dataset of
            (image, label). By default, the bundled sample.
        image_size: The side, or the (height, width), of the model's input.
        batch_size: Images per optimiser step, over all devices and accumulated batches.
        augment: Any `augment` keys of the config, such as `{"pad": 4, "flip": 0.5}`.
        seed: Decides the order and the augmentation. By default, that of `lightning.seed_everything`.
        **data: Any other `data` key of the config, such as `workers`, `mean`, `classes` or `val_split`.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | Sequence[Any] | Dataset | None = None,
        image_size: int | tuple[int, int] | None = None,
        batch_size: int | None = None,
        *,
        augment: Mapping[str, Any] | None = None,
        seed: int | None = None,
        **data: Any,
    ) -> None:
        super().__init__()
        data |= {"image_size": image_size} | ({} if batch_size is None else {"batch_size": batch_size})
        if isinstance(source, str | os.PathLike):
            data, source = data | {"name": "folder", "root": os.fspath(source)}, None
        self.settings, self.augment = DataSettings.parse(data), AugmentSettings.parse(augment or {})
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", DEFAULTS["seed"])) if seed is None else seed
        self.dataset = source if isinstance(source, Dataset) else open_dataset(self.settings, source)
        train = self.dataset.train
        self.epoch_steps = max(1, round(len(train.labels) / self.settings.batch_size)) if train else 0
        self.steps: int | None = None  # of the whole run, if not the Trainer's estimate
        self.validation_images = len(self.dataset.val.labels)
        # Called with the training images that were replaced, as {name: reason}.
        self.on_unreadable: Callable[[dict[str, str]], None] = warn_unreadable
        # Called when a training batch has arrived, before it goes to the device.
        self.on_loaded: Callable[[], None] | None = None
        self._batches_loaded = 0
        self._loaders: list[BatchLoader] = []

    @property
    def classes(self) -> list[str]:
        return self.dataset.classes

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    def use(self, transform: Transform, outputs: Sequence[int]) -> None:
        """Choose the preprocessing, and the model's output for each class. Otherwise `setup` does."""
        self.transform, self.outputs, self.normalizer = transform, outputs, Normalizer(transform)

    def place(self, device: torch.device, rank: int, world: int, per_node: int, accumulate: int) -> None:
        """Take one rank's share of the batches."""
        size, dataset, self.device = self.settings.batch_size, self.dataset, device
        resources, splits = RankResources.measure(per_node), dataset.splits()
        if dataset.train is not None and self._is_from_files:
            per_image = _SHARE_FOR_IMAGES * resources.memory / sum(len(s.labels) for s in splits.values())
            splits = {name: kept_if_it_fits(split, per_image) for name, split in splits.items()}
        if dataset.train is not None:
            require_even_split(size, world, accumulate)
            order = Order(len(dataset.train.labels), size, self.seed, self.augment.repeats)
            batches = Batches(splits["train"], self.transform, self.outputs)
            self.training = TrainingBatches(batches, order, rank, world, accumulate)
        batches = Batches(splits["val"], self.transform, self.outputs)
        per_pass = max(1, size // (world * accumulate))
        self.validation = ValidationBatches(batches, self.validation_images, rank, world, per_pass)

        batch_bytes = per_pass * self.transform.image_bytes
        if (as_floats := 4 * batch_bytes) > resources.memory and dataset.train is not None:
            raise ConfigError(
                f"One pass of {per_pass:,} images would take {as_floats / 1e9:,.0f} GB, and a rank has "
                f"{resources.memory / 1e9:,.0f} GB of memory. Lower data.batch_size or the image size, or "
                "raise trainer.accumulate_grad_batches."
            )
        # On a CPU the model wants every core, and takes far longer over an image than the loader does.
        usual = 0 if device.type == "cpu" or dataset.in_memory else resources.workers_for(batch_bytes)
        self.workers = usual if self.settings.workers is None else self.settings.workers
        self.cores = resources.cores

    @property
    def is_filling_memory(self) -> bool:
        """Whether this is the first pass over images that later passes need not decode."""
        is_first_pass = self._batches_loaded <= self.epoch_steps * self.training.accumulate
        return is_first_pass and isinstance(self.training.batches.split, KeptSplit)

    def what_would_help(self, waiting: float) -> str:
        """The advice for a run that spends that share of its time waiting for batches."""
        facts = {"on_cpu": self.device.type == "cpu", "from_files": self._is_from_files}
        return loading_advice(waiting, self.workers, self.cores, self.training.batches, **facts)

    def setup(self, stage: str) -> None:
        trainer = self.trainer
        if not hasattr(self, "transform"):
            module = trainer.lightning_module if trainer else nn.Module()
            model = getattr(module, "model", module)
            outputs = outputs_for_classes(model, self.dataset, training=stage == "fit")
            preprocessing = choose_preprocessing(self.settings, self.dataset, stated_input(model), {})
            self.use(Transform(preprocessing, self.augment, None), outputs)
        if trainer is None:
            self.place(torch.device("cpu"), rank=0, world=1, per_node=1, accumulate=1)
        else:
            ranks = trainer.global_rank, trainer.world_size, trainer.num_devices
            self.place(trainer.strategy.root_device, *ranks, trainer.accumulate_grad_batches)

    def train_dataloader(self) -> BatchLoader:
        accumulate = self.training.accumulate
        length = self.epoch_steps * accumulate

        def from_this_step() -> range:
            first = self.trainer.global_step * accumulate if self.trainer else 0
            return range(first, first + length)

        return self._loader(self.training, length, from_this_step)

    def val_dataloader(self) -> BatchLoader:
        return self._loader(self.validation, len(self.validation))

    def teardown(self, stage: str) -> None:
        while self._loaders:
            self._loaders.pop().close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("")

    def on_before_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        self._batches_loaded += batch.step is not None
        if self.on_loaded and self.trainer and self.trainer.training:
            self.on_loaded()
        if not batch.unreadable:
            return batch
        if self.trainer is None or not self.trainer.training:
            name, reason = next(iter(batch.unreadable.items()))
            raise DataError(f"Cannot read the validation image {name}: {reason}. Restore it or remove it.")
        if (batch.labels == FILLER).any():
            names = some_of(f"{name} ({reason})" for name, reason in batch.unreadable.items())
            raise DataError(f"No readable image could be found to replace {names}. Check data.root.")
        self.on_unreadable(batch.unreadable)
        return batch

    def on_after_batch_transfer(self, batch: Batch, dataloader_idx: int) -> tuple[Images, Labels]:
        images, labels = self.normalizer(batch)
        if (sizes := self.augment.sizes) and batch.step is not None and isinstance(images, torch.Tensor):
            stage = min(batch.step * len(sizes) // self._planned_steps(), len(sizes) - 1)
            images = with_short_side(images, sizes[stage])
        return images, labels

    def on_device(self, batch: Batch) -> tuple[Any, Any]:
        """A loader's batch as the model gets it, for a pass outside the Trainer's loop."""
        return self.on_after_batch_transfer(move_data_to_device(batch, self.device), 0)

    def _planned_steps(self) -> int:
        steps = self.steps or (self.trainer.estimated_stepping_batches if self.trainer else 0)
        if not 0 < steps < math.inf:
            raise ConfigError(
                "augment.sizes divides a run's steps. Give the Trainer max_steps or max_epochs."
            )
        return int(steps)

    @property
    def _is_from_files(self) -> bool:
        return self.settings.root is not None and not self.settings.target

    def _loader(self, *arguments: Any) -> BatchLoader:
        self._loaders.append(BatchLoader(*arguments, workers=self.workers, pin=self.device.type == "cuda"))
        return self._loaders[-1]


def warn_unreadable(unreadable: dict[str, str]) -> None:
    for name, reason in unreadable.items():
        warn(f"Cannot read the training image {name}: {reason}. Another stands in for it.")
