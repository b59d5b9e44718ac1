"""`ImageDataModule`, the Lightning data module: this rank's share of every batch."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import psutil
import torch
from lightning import LightningDataModule
from lightning.pytorch.utilities import move_data_to_device
from torch import nn

from vitmask.data.pipeline.batches import FILLER, Batch, Batches
from vitmask.data.pipeline.loader import BatchLoader
from vitmask.data.pipeline.normalizing import Images, Labels, Normalizer
from vitmask.data.pipeline.order import Order
from vitmask.data.pipeline.preprocessing import choose_preprocessing
from vitmask.data.pipeline.sharding import TrainingBatches, ValidationBatches
from vitmask.data.pipeline.transforms import Transform
from vitmask.data.sources.classes import head_indices
from vitmask.data.sources.dataset import Dataset
from vitmask.data.sources.open import open_dataset
from vitmask.distributed import container
from vitmask.distributed.cores import cores_of_rank
from vitmask.distributed.devices import require_even_split
from vitmask.errors import ConfigError, DataError
from vitmask.models.build import stated_input
from vitmask.models.head import index_hint
from vitmask.models.hugging_face import class_names
from vitmask.settings import AugmentSettings, DataSettings
from vitmask.settings.keys import DEFAULTS
from vitmask.settings.limits import MAX_WORKERS
from vitmask.terminal import some_of, warn

_MEMORY_FOR_WORKERS = 0.5  # the share that their batches may take, unless data.workers is set
_BATCHES_PER_WORKER = 4  # two that wait, each in shared and then in pinned memory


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
        self.validation_images = len(self.dataset.val.labels)
        # Hears of training images that were replaced, as {name: reason}.
        self.on_unreadable: Callable[[dict[str, str]], None] = warn_unreadable
        # Hears that a training batch has arrived, before it goes to the device.
        self.on_loaded: Callable[[], None] | None = None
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
        if dataset.train is not None:
            require_even_split(size, world, accumulate)
            order = Order(len(dataset.train.labels), size, self.seed, self.augment.repeats)
            batches = Batches(dataset.train, self.transform, self.outputs)
            self.training = TrainingBatches(batches, order, rank, world, accumulate)
        batches, per_pass = Batches(dataset.val, self.transform, self.outputs), size // (world * accumulate)
        self.validation = ValidationBatches(batches, self.validation_images, rank, world, max(per_pass, 1))
        self.cores = max(1, int(min(cores_of_rank(per_node), container.core_quota() / per_node)))
        batch_bytes = max(per_pass, 1) * self.transform.image_bytes
        memory = min(psutil.virtual_memory().total, container.memory_limit()) / per_node
        if (as_floats := 4 * batch_bytes) > memory and dataset.train is not None:
            raise ConfigError(
                f"One pass of {per_pass:,} images would take {as_floats / 1e9:,.0f} GB, and a rank has "
                f"{memory / 1e9:,.0f} GB of memory. Lower data.batch_size or the image size, or raise "
                "trainer.accumulate_grad_batches."
            )
        room = min(_MEMORY_FOR_WORKERS * memory, container.shared_memory_limit() / per_node)
        with_room = int(room / (_BATCHES_PER_WORKER * batch_bytes))
        usual = max(1, min(self.cores - 1, with_room, MAX_WORKERS))
        # On a CPU the model wants every core, and takes far longer over an image than the loader does.
        usual = 0 if device.type == "cpu" or dataset.layout.startswith("bundled") else usual
        self.workers = usual if self.settings.workers is None else self.settings.workers

    def what_would_help(self, waiting: float) -> str:
        """For a run that spends that share of its time waiting for batches."""
        needed = max(self.workers + 1, math.ceil(max(self.workers, waiting) / max(1 - waiting, 0.01)))
        if self.device.type == "cpu":  # where workers take their cores from the model
            remedies = [f"set data.workers={min(needed, max(self.cores, self.workers + 1))}"]
        elif needed < self.cores:
            remedies = [f"set data.workers={needed}"]
        else:
            remedies = [f"give each rank {needed + 1} cores for {needed} workers (srun --cpus-per-task)"]
        could_move = self.augment.rand_augment and not (self.augment.on_device or self.transform.patching)
        if could_move and self.device.type != "cpu":
            remedies.append("set augment.on_device=true, so that the device carries out RandAugment")
        if self.settings.root is None:
            remedies.append("make your Dataset's __getitem__ faster")
        else:
            remedies.append("shrink large images once with `vitmask pack --short-side 256`")
            remedies.append("copy the data to a local disk")
        return (
            f"A rank has {self.workers} loader worker(s) and {self.cores} core(s). What would help:"
            + "".join(f"\n  - {remedy}" for remedy in remedies)
        )

    def setup(self, stage: str) -> None:
        trainer = self.trainer
        if not hasattr(self, "transform"):
            module = trainer.lightning_module if trainer else nn.Module()
            self._follow(getattr(module, "model", module))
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
        return self.normalizer(batch)

    def on_device(self, batch: Batch) -> tuple[Any, Any]:
        """A loader's batch as the model gets it, for a pass outside the Trainer's loop."""
        return self.normalizer(move_data_to_device(batch, self.device))

    def _loader(self, *arguments: Any) -> BatchLoader:
        self._loaders.append(BatchLoader(*arguments, workers=self.workers, pin=self.device.type == "cuda"))
        return self._loaders[-1]

    def _follow(self, model: nn.Module) -> None:
        outputs = getattr(model, "num_classes", None) or self.num_classes
        if outputs < self.num_classes:
            raise DataError(
                f"{self.dataset.title} has {self.num_classes:,} classes, and the model has {outputs:,} "
                "outputs. Build it with num_classes=data.num_classes."
            )
        preprocessing = choose_preprocessing(self.settings, self.dataset, stated_input(model), {})
        names = class_names(getattr(getattr(model, "config", None), "id2label", None))
        names = names or getattr(model, "pretrained_cfg", {}).get("label_names")
        names = list(names) if names and len(names) == outputs else None
        indices = head_indices(self.classes, outputs, names, indexed_heads=self.dataset.indexed_heads)
        if indices is None:
            warn(
                f"The model's {outputs:,} outputs are not known to stand for {some_of(self.classes, 3)}, so "
                f"these take the first {self.num_classes:,}.{index_hint(self.classes, outputs)}"
            )
        self.use(Transform(preprocessing, self.augment, None), indices or range(self.num_classes))


def warn_unreadable(unreadable: dict[str, str]) -> None:
    for name, reason in unreadable.items():
        warn(f"Cannot read the training image {name}: {reason}. Another stands in for it.")
