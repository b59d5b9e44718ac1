"""The set-up of training and evaluation: a model and data that fit each other."""

import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from vitmask.attention.registry import Attention, load_attention
from vitmask.data.batches import derive_seed
from vitmask.data.classes import IMAGENET_OUTPUTS, all_numbers, are_indices, imagenet_classes
from vitmask.data.dataset import Dataset
from vitmask.data.factory import open_dataset
from vitmask.data.torch_datasets import seed_generators, seeded
from vitmask.data.transforms import Patching, Transform, choose_preprocessing
from vitmask.distributed.ranks import Ranks
from vitmask.errors import DataError, WeightsError
from vitmask.models.build import build_model, stated_input
from vitmask.models.loading import Head, attention_heads, choose_design, choose_head, load_weights
from vitmask.models.weights import Weights
from vitmask.redaction import without_secrets
from vitmask.runs.directory import Record
from vitmask.settings import DataSettings, ModelSettings, Settings, backend_title
from vitmask.training.datamodule import ImageDataModule
from vitmask.training.job import Job
from vitmask.training.module import ViTClassifier
from vitmask.training.optimizer import freeze
from vitmask.training.schedule import validation_images

_SAMPLE_HINT = ". For ImageNet, add data=imagenet data.root=PATH"


@dataclass(frozen=True)
class Setup:
    """A classifier on its device with its attention in place, and this rank's data."""

    module: ViTClassifier
    data: ImageDataModule
    head: Head
    design: dict[str, Any]
    attention: dict[str, Any]  # its settings
    sites: list[str] | None  # those that have the backend, while the others have sdpa; None under `stock`
    has_own_size: bool  # the images have the size that the weights, or timm's model, were made for

    def record(self) -> Record:
        """The model and the preprocessing, for run.json."""
        transform = self.data.transform
        patching = {"patching": asdict(transform.patching)} if transform.patching else {}
        return {
            "model": self.design,
            "parameters": sum(parameter.numel() for parameter in self.module.model.parameters()),
            "preprocessing": asdict(transform.preprocessing) | patching,
        }

    def about(self) -> dict[str, Any]:
        """What a checkpoint needs so that its weights can be used with no other file."""
        return {
            "design": without_secrets(self.design),
            "attention": without_secrets(self.attention),
            "heads": attention_heads(self.module.model),
            "preprocessing": asdict(self.data.transform.preprocessing),
            "classes": self.head.classes,
            "held_out": self.data.dataset.held_out,
        }


def load_backend(settings: Settings) -> Attention:
    chosen = settings.attention
    with seeded(derive_seed(settings.seed, "attention")):  # an instance draws its weights on import
        return load_attention(chosen.name, chosen.fn, chosen.arguments)


def load_inputs(job: Job, held_out: dict[str, Any] | None = None) -> tuple[Attention, Dataset]:
    """The attention backend and the data set, which are all it takes to tell one run from another.

    `held_out` is that of the weights that are to be scored.
    """
    attention, data, own = load_backend(job.settings), job.settings.data, None
    if data.target:
        with seeded(data.subset_seed):  # so that a random split is the same on every rank and in every run
            config = {"_target_": data.target, **data.arguments, **({"root": data.root} if data.root else {})}
            own = job.instantiate(config, "data")
    native = job.settings.input.name == "native"
    dataset = open_dataset(data, own, need_train=job.kind == "train", outlined=native, held_out=held_out)
    written = job.path.resolve()
    for folder in (written, *written.parents) if dataset.is_unsplit else ():
        if folder.name in dataset.classes and folder.parent == Path(dataset.title).resolve():
            raise DataError(
                f"{folder} is where this run is written, and would count as a class. Move it away, and run "
                "the command from outside data.root."
            )
    return attention, dataset


def set_up(
    job: Job,
    ranks: Ranks,
    attention: Attention,
    dataset: Dataset,
    weights: Weights | None,
    *,
    same_data: bool = False,
    **training: Any,
) -> Setup:
    """Build the model and the data module, and say what they are.

    With `same_data`, the weights were trained on this data set, so numbered classes fit their head.
    `training` are the arguments of `ViTClassifier` that only a training run needs.
    """
    settings = job.settings
    hint = _SAMPLE_HINT if settings.data.name == "sample" and job.kind == "train" else ""
    ranks.say(f"Data: {dataset.summary()}{hint}")
    if weights and weights.lacks and not (dataset.prepared or (settings.data.mean and settings.data.std)):
        unknown = f"Found no {weights.lacks} for {weights.source}, so its preprocessing is unknown."
        if job.kind != "train":
            raise WeightsError(f"{unknown} Set data.mean and data.std, or put that file beside them.")
        ranks.warn(f"{unknown} It is tuned on a default. To choose another, set data.mean and data.std.")
    design = choose_design(settings.model, weights, settings.data.image_size)
    trains, names = job.kind == "train", dataset.classes
    if (
        is_imagenet := settings.data.name == "imagenet"
        and len(names) == IMAGENET_OUTPUTS
        and are_indices(names)
    ):
        names = imagenet_classes()  # for the head to keep, since numbers could be any classes
    indexed = range(sys.maxsize) if same_data or is_imagenet else dataset.indexed_heads
    head = choose_head(settings.model, names, weights, training=trains, indexed_heads=indexed)
    if weights and not trains:
        _require_read_alike(settings.data, dataset, weights)
    blueprint = ModelSettings.parse(design | {"grad_checkpointing": settings.model.grad_checkpointing})
    seed_generators(weights_seed := derive_seed(settings.seed, "weights"))
    torch.manual_seed(weights_seed)  # on every device
    native = settings.input.name == "native"
    model = build_model(blueprint, head.outputs, native=native, instantiate=job.instantiate)
    with seeded(derive_seed(settings.seed, "attention")):
        sites = attention.put_into(model)
    notes = []
    if weights is not None:
        notes = [f"weights from {weights.source}", *load_weights(model, weights, new_head=head.is_new)]
        notes += [f"a new head for {head.outputs:,} classes"] if head.is_new else []
        if weights.attention and (before := backend_title(weights.attention)) != settings.attention.title:
            notes.append(f"they were trained with {before}")
    if head.outputs != (classes := len(dataset.classes)):
        notes.append(f"the {classes:,} classes keep their indices in its {head.outputs:,}-way head")
    if trains and settings.model.freeze:
        freeze(model, settings.model.freeze)
        trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        notes.insert(0, f"{trained:,} of them train")
    module = ViTClassifier(model, mask_queries=settings.input.mask_queries, **training).to(ranks.device)
    if not trains:
        module.eval()
        if weights is not None and weights.progress:
            module.set_progress(*weights.progress)

    transform = _transform(settings, dataset, model, weights)
    data = ImageDataModule(
        dataset, augment=settings.augment.plain(), seed=settings.seed, **settings.data.plain()
    )
    data.use(transform, head.indices)
    data.validation_images = validation_images(
        settings.trainer, data.validation_images, settings.data.batch_size
    )
    accumulate = settings.trainer.accumulate_grad_batches
    data.place(ranks.device, ranks.rank, ranks.world, ranks.hardware.per_node, accumulate)

    if weights and weights.design:
        sizes = weights.preprocessing.get("size"), weights.built_for
        has_own_size = not any(sizes) or tuple(transform.preprocessing.size) in map(
            tuple, filter(None, sizes)
        )
    else:
        has_own_size = not {"_target_", "img_size", "patch_size"} & design.keys()
    swapped = None if attention.is_stock else sites
    setup = Setup(module, data, head, design, settings.attention.plain(), swapped, has_own_size)
    ranks.say(
        "; ".join([f"Model: {blueprint.title}, {setup.record()['parameters'] / 1e6:.3g}M parameters", *notes])
    )
    ranks.say(f"Preprocessing: {transform.summary()}")
    if 0 < data.validation_images < len(dataset.val.labels):
        ranks.say(f"Validation: only {data.validation_images:,} images, spread through the split")
    return setup


def _require_read_alike(data: DataSettings, dataset: Dataset, weights: Weights) -> None:
    """Refuses to score images whose scale or labels may not be those that the weights were trained on."""
    white = weights.preprocessing.get("white_level")
    if white and dataset.white_level not in (None, white) and not data.white_level:
        raise DataError(
            f"{white:g} was white when {weights.source} was trained, and these images' values suggest "
            f"{dataset.white_level:g}. Set data.white_level to the one that is white in them."
        )
    names, is_folder = dataset.classes, data.root and not data.target
    is_guess = is_folder and not weights.classes and len(names) == weights.outputs != IMAGENET_OUTPUTS
    if is_guess and all_numbers(names) and names != sorted(names) and len(names) not in dataset.indexed_heads:
        raise WeightsError(
            f"{weights.source} does not name its classes, and torchvision would put 10 before 2. If its "
            "outputs are in numeric order, as timm's are, set data.classes_are_indices=true. Otherwise name "
            "the classes so that they sort in its order."
        )


def _transform(settings: Settings, dataset: Dataset, model: Any, weights: Weights | None) -> Transform:
    of_weights = weights.preprocessing if weights else {}
    preprocessing = choose_preprocessing(settings.data, dataset, stated_input(model), of_weights)
    patching = None
    if settings.input.name == "native":
        size = model.embeds.patch_size[0]
        square = (preprocessing.size[0] // size) * (preprocessing.size[1] // size)
        patching = Patching(size, settings.input.max_patches or square)
    return Transform(preprocessing, settings.augment, patching)
