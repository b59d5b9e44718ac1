"""From settings to the data, the model and the preprocessing that fit each other."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from vitmask.attention import Backend, swap_attention
from vitmask.data.batches import Batches
from vitmask.data.classes import head_indices, imagenet_classes
from vitmask.data.files import open_files
from vitmask.data.order import derive_seed
from vitmask.data.sample import open_sample
from vitmask.data.source import Dataset, Split
from vitmask.data.transforms import Patching, Preprocessing, Transform
from vitmask.errors import ConfigError, WeightsError
from vitmask.models.building import build_model
from vitmask.models.loading import attention_heads, classifier_outputs, load_weights
from vitmask.models.weights import Weights
from vitmask.settings import DataSettings, ModelSettings, Settings
from vitmask.terminal import some_of
from vitmask.training.classifier import Classifier

_NOT_ARCHITECTURE = {"weights", "follow_weights", "use_ema", "new_head", "num_classes", "grad_checkpointing"}


@dataclass(frozen=True)
class Head:
    outputs: int
    indices: list[int]  # the output for each of the data's classes
    classes: list[str] | None  # the name of each output
    is_new: bool


@dataclass(frozen=True)
class Assembly:
    classifier: Classifier
    transform: Transform
    head: Head
    design: dict[str, Any]
    notes: list[str]

    def batches(self, split: Split) -> Batches:
        return Batches(split, self.transform, self.head.indices)

    def about(self) -> dict[str, Any]:
        """What a checkpoint needs so that its weights can be used with no other file."""
        return {
            "design": self.design,
            "heads": attention_heads(self.classifier.network),
            "preprocessing": {
                key: value for key, value in asdict(self.transform.preprocessing).items() if key != "size"
            },
            "classes": self.head.classes,
        }

    def summary(self) -> str:
        count = sum(parameter.numel() for parameter in self.classifier.parameters())
        patching, (height, width) = self.transform.patching, self.transform.preprocessing.size
        shape = (
            f"up to {patching.max_patches} patches of {patching.size} px"
            if patching
            else f"{width}x{height} px"
        )
        return "; ".join([f"{self.design['name']}, {count / 1e6:.1f}M parameters, {shape}", *self.notes])


def open_dataset(settings: Settings, *, need_train: bool) -> Dataset:
    if settings.data.root is None:
        return open_sample(outlined=settings.input.name == "native", need_train=need_train)
    return open_files(Path(settings.data.root), max_pixels=settings.data.max_pixels, need_train=need_train)


def assemble(settings: Settings, dataset: Dataset, backend: Backend, weights: Weights | None) -> Assembly:
    design = _design(settings.model, weights)
    head = _choose_head(settings.model, dataset, weights)
    native = settings.input.name == "native"
    torch.manual_seed(derive_seed(settings.seed, "weights"))
    model = ModelSettings(**design, grad_checkpointing=settings.model.grad_checkpointing)
    network: Any = build_model(model, head.outputs, native=native)
    notes = []
    if weights is not None:
        notes = [f"weights from {weights.source}", *load_weights(network, weights, new_head=head.is_new)]
        notes += [f"a new head for {head.outputs:,} classes"] if head.is_new else []
    if head.outputs != len(dataset.classes):
        notes.append(
            f"the {len(dataset.classes):,} classes keep their indices in its {head.outputs:,}-way head"
        )

    preprocessing = _preprocessing(network.pretrained_cfg, weights, settings.data)
    patching = None
    if native:
        size = network.embeds.patch_size[0]
        square = (preprocessing.size[0] // size) * (preprocessing.size[1] // size)
        patching = Patching(size, settings.input.max_patches or square)
    classifier = Classifier(
        swap_attention(network, backend), preprocessing, patching, settings.input.mask_queries
    )
    return Assembly(classifier, Transform(preprocessing, settings.augment, patching), head, design, notes)


def _design(model: ModelSettings, weights: Weights | None) -> dict[str, Any]:
    chosen = model.model_dump(
        mode="json", exclude=_NOT_ARCHITECTURE, exclude_defaults=True, exclude_none=True
    )
    chosen["name"] = model.name
    if weights is None:
        return chosen
    if model.follow_weights and weights.design:
        return weights.design | chosen | {"name": weights.design["name"]}
    # Under its own name a model keeps its settings. Under another, a misfit must show as one.
    same_model = weights.design.get("name") == model.name and not weights.hugging_face
    return (weights.design if same_model else weights.required) | chosen


def _choose_head(model: ModelSettings, dataset: Dataset, weights: Weights | None) -> Head:
    classes, training = dataset.classes, dataset.train is not None
    loaded = classifier_outputs(weights.state) if weights else None
    may_keep = model.num_classes in (None, loaded) and not model.new_head
    if weights and loaded and may_keep and (indices := head_indices(classes, loaded, weights.classes)):
        return Head(
            loaded, indices, weights.classes or (classes if len(classes) == loaded else None), is_new=False
        )
    if weights and not training:
        has = f"a classifier for {loaded:,} other classes" if loaded else "no classifier"
        raise WeightsError(
            f"{weights.source} has {has}, so it cannot score these {len(classes):,} ({some_of(classes, 3)}). "
            "Point data.root at the classes it was trained on, or fine-tune it with `vitmask train`."
        )
    outputs = model.num_classes or len(classes)
    if outputs == len(classes):
        return Head(outputs, list(range(outputs)), classes, is_new=True)
    if outputs == 1000 and (indices := head_indices(classes, outputs)) is not None:
        return Head(outputs, indices, imagenet_classes(), is_new=True)
    raise ConfigError(
        f"model.num_classes={outputs} does not fit the data's {len(classes):,} classes. Leave it out; "
        "it is for training a subset of ImageNet with the whole 1,000-way head."
    )


def _preprocessing(
    model_config: dict[str, Any], weights: Weights | None, data: DataSettings
) -> Preprocessing:
    """The config's word counts first, then that of the weights, then timm's for the model."""
    usual = {key: model_config[key] for key in ("mean", "std", "interpolation", "crop_pct")}
    stated = Preprocessing(
        size=model_config["input_size"][1:], **(usual | (weights.preprocessing if weights else {}))
    )
    if data.crop_pct is not None and stated.squash:  # asking for a crop is asking for timm's protocol
        stated = replace(stated, squash=False, interpolation=usual["interpolation"])
    chosen = data.model_dump(include=set(usual), exclude_none=True)
    return replace(stated, **chosen)
