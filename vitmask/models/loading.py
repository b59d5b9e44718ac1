"""Fit pretrained weights to a run: choose the architecture and the classifier head, and load the tensors."""

import shlex
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torchvision
from timm.models.naflexvit import NaFlexVit
from torch import Tensor, nn

from vitmask.attention.sites import BACKEND, is_in_backend
from vitmask.attention.tokens import usual_grid
from vitmask.data.classes import IMAGENET_OUTPUTS, all_numbers, are_indices, head_indices, imagenet_classes
from vitmask.data.dataset import Dataset
from vitmask.errors import ConfigError, DataError, WeightsError
from vitmask.models.hugging_face import class_names
from vitmask.models.positions import as_native, resized, trained_grid
from vitmask.models.weights import Weights, unwrapped
from vitmask.settings import ModelSettings, backend_title
from vitmask.settings.keys import targets_in
from vitmask.terminal import some_of

_NOT_ARCHITECTURE = {
    "weights",
    "follow_weights",
    "use_ema",
    "new_head",
    "num_classes",
    "grad_checkpointing",
    "freeze",
}


def choose_design(
    model: ModelSettings, weights: Weights | None, image_size: int | tuple[int, int] | None = None
) -> dict[str, Any]:
    """The model settings that rebuild the architecture: the user's, over those that came with the weights."""
    chosen = {key: value for key, value in model.changed().items() if key not in _NOT_ARCHITECTURE}
    chosen["name"] = model.name
    stored = weights.design if weights else {}
    # Under its own name a model keeps its settings. Under another, a misfit must show as one.
    same_model = weights and stored.get("name") == model.name and not weights.hugging_face
    follows = (same_model or (model.follow_weights and stored)) and (not model.target or "_target_" in stored)
    if image_size and not model.target and not (follows and "_target_" in stored):
        size = image_size if isinstance(image_size, int) else list(image_size)
        if chosen.setdefault("img_size", size) != size:
            raise ConfigError(
                f"model.img_size={chosen['img_size']} and data.image_size={size} differ. Set one."
            )
    if weights is None:
        return chosen
    if not follows:
        return weights.required | chosen
    design = stored | chosen | {"name": stored["name"]}
    trusted = {*targets_in(chosen), *(["_target_"] if torchvision_builder(design.get("_target_")) else [])}
    if foreign := [key for key in targets_in(design) if key not in trusted]:
        overrides = shlex.join(f"model.{key}={targets_in(design)[key]}" for key in foreign)
        raise WeightsError(
            f"{weights.source} is for a model of your own, and loading weights never runs code that they "
            f"name. If you trust it, add {overrides}"
        )
    return design


def torchvision_builder(target: str | None) -> Callable[..., nn.Module] | None:
    """The classifier of torchvision at that address, if it is one. Like a timm name, a file may choose it."""
    package, _, name = (target or "").replace(":", ".").rpartition(".")
    found = vars(torchvision.models).get(name) if package == "torchvision.models" else None
    is_model = isinstance(found, type) and issubclass(found, nn.Module)
    return found if is_model or name in torchvision.models.list_models(torchvision.models) else None


@dataclass(frozen=True)
class Head:
    """A classifier's outputs, and how they map to a data set's classes."""

    outputs: int
    indices: list[int]  # the output for each of the data's classes
    classes: list[str] | None  # the name of each output
    is_new: bool


def choose_head(
    model: ModelSettings,
    classes: list[str],
    weights: Weights | None,
    *,
    training: bool,
    indexed_heads: Container[int] = (),
) -> Head:
    """The head of the weights if it knows these classes. Otherwise a new one, which only training can use."""
    loaded = weights.outputs if weights else None
    # Whoever fine-tunes on jaguar, ram and impala may well mean cars.
    by_common_name = not training or model.num_classes is not None
    find = partial(head_indices, classes, indexed_heads=indexed_heads, by_common_name=by_common_name)
    may_keep = model.num_classes in (None, loaded) and not model.new_head
    if weights and loaded and may_keep and (indices := find(loaded, weights.classes)):
        in_order = indices == list(range(loaded))
        return Head(loaded, indices, weights.classes or (classes if in_order else None), is_new=False)
    if weights and not training:
        known = f" ({some_of(map(repr, weights.classes), 2)})" if weights.classes else ""
        has = f"a classifier for {loaded:,} other classes{known}" if loaded else "no classifier"
        raise WeightsError(
            f"{weights.source} has {has}, so it cannot score these {len(classes):,} "
            f"({some_of(map(repr, classes), 3)}). Point data.root at the classes it was trained on, or "
            "fine-tune it with `vitmask train`." + _index_hint(classes, loaded or 0, weights.classes or [])
        )
    outputs = model.num_classes or len(classes)
    if outputs == len(classes):
        return Head(outputs, list(range(outputs)), classes, is_new=True)
    if outputs == IMAGENET_OUTPUTS and (indices := find(outputs)) is not None:
        return Head(outputs, indices, imagenet_classes(), is_new=True)
    raise ConfigError(
        f"model.num_classes={outputs} does not fit the data's {len(classes):,} classes. Leave it out; "
        "it is for training a subset of ImageNet with the whole 1,000-way head."
        + _index_hint(classes, outputs if outputs == IMAGENET_OUTPUTS else 0)
    )


def outputs_for_classes(model: nn.Module, dataset: Dataset, *, training: bool = True) -> Sequence[int]:
    """The output that stands for each of the data's classes, in a model that the user has built."""
    classes = dataset.classes
    outputs = getattr(model, "num_classes", None) or len(classes)
    if outputs < len(classes):
        raise DataError(
            f"{dataset.title} has {len(classes):,} classes, and the model has {outputs:,} outputs. Build it "
            "with num_classes=data.num_classes."
        )
    names = class_names(getattr(getattr(model, "config", None), "id2label", None))
    names = names or class_names(getattr(model, "pretrained_cfg", {}).get("label_names"))
    names = names if names and len(names) == outputs else None
    if indices := head_indices(classes, outputs, names, indexed_heads=dataset.indexed_heads):
        return indices
    if not training and (names or outputs > len(classes)):
        raise DataError(
            f"The model's {outputs:,} outputs are not known to stand for {some_of(classes, 3)}, so it cannot "
            "score them. Fit it first, or name its outputs in a list, pretrained_cfg['label_names']."
            + _index_hint(classes, outputs)
        )
    return range(len(classes))


def _index_hint(classes: list[str], outputs: int, head_classes: list[str] | None = None) -> str:
    """The advice for classes that could stand for the outputs of such a head, by number or in their order."""
    if all_numbers(classes) and max(map(int, classes)) < outputs:
        return " If those numbers are the indices of the head's outputs, set data.classes_are_indices=true."
    if len(classes) == outputs and head_classes is not None and are_indices(head_classes):
        return " If its outputs stand for these classes in this order, set data.classes_are_indices=true."
    if outputs == IMAGENET_OUTPUTS and head_classes and are_indices(head_classes):
        return " If its outputs stand for ImageNet's classes, set data.classes_are_indices=true."
    return ""


def attention_heads(model: nn.Module) -> int | None:
    """The number of heads in the model's first attention module."""
    return next(
        (vars(module)["num_heads"] for module in model.modules() if "num_heads" in vars(module)), None
    )


def load_weights(model: nn.Module, weights: Weights, *, new_head: bool = False) -> list[str]:
    """Load all of the weights or none, and return a note for the user on each thing that was adapted.

    With `new_head`, the model keeps its own classifier.
    """
    # A model of the user's may itself keep everything under `model.`, which the weights' keys have lost.
    keys = dict(zip(unwrapped(tensors := model.state_dict()), tensors, strict=True))
    own, state = {name: tensors[key] for name, key in keys.items()}, dict(weights.state)
    notes = [f"without {some_of(weights.unused)}, which no classifier uses"] if weights.unused else []
    if new_head:
        state = {key: tensor for key, tensor in state.items() if not weights.is_classifier(key)}
        state |= {key: tensor for key, tensor in own.items() if weights.is_classifier(key)}
    if weights.is_native and not isinstance(model, NaFlexVit):
        raise WeightsError(f"{weights.source} was trained on images of their own shape. Add input=native.")
    grid = trained_grid(model, weights)
    if isinstance(model, NaFlexVit) and not weights.is_native:
        state = as_native(state, model, grid)
    tables = {key: resized(model, keys[key], state[key], grid) for key in own if key in state}
    if tables := {key: table for key, table in tables.items() if table is not None}:
        before = "x".join(map(str, grid)) if grid else "a square"
        notes.append(
            f"positions resized from {before} to {'x'.join(map(str, usual_grid(model) or ()))} patches"
        )
        state |= tables

    _require_room_for_backend(own, state, weights)
    if fresh := [key for key in own if is_in_backend(key) and key not in state]:
        kinds = dict.fromkeys(key.partition(f"{BACKEND}.")[2] for key in fresh)
        notes.append(f"the attention's {', '.join(kinds)} start fresh ({some_of(fresh, 2)})")
        state |= {key: own[key] for key in fresh}
    _require_fit(own, state, weights, attention_heads(model))
    model.load_state_dict({keys[name]: tensor for name, tensor in state.items()})
    return notes


def _require_room_for_backend(own: dict[str, Tensor], state: dict[str, Tensor], weights: Weights) -> None:
    """Refuses to drop or merge the trained parameters of an attention variant."""
    if lost := [key for key in state if is_in_backend(key) and key not in own]:
        trained = f"with {backend_title(weights.attention)}" if weights.attention else "with them"
        raise WeightsError(
            f"This attention has no place for {some_of(lost, 3)} in {weights.source}, so those weights would "
            f"be lost. It was trained {trained}: leave out the attention keys to follow that, or choose it."
        )
    first_key: dict[int, str] = {}  # an instance that all sites share has one tensor under several keys
    for key, tensor in own.items():
        first = first_key.setdefault(tensor.data_ptr(), key)
        if is_in_backend(key) and {first, key} <= state.keys() and not torch.equal(state[first], state[key]):
            raise WeightsError(
                f"{weights.source} has its own {key} for each site, and this attention shares one, so those "
                "weights would be lost. Choose the class, and not an instance of it."
            )


def _require_fit(
    own: dict[str, Tensor], state: dict[str, Tensor], weights: Weights, heads: int | None
) -> None:
    misfits = [key for key in own if key in state and state[key].shape != own[key].shape]
    problems = {
        "missing": [key for key in own if key not in state],
        "unused": [key for key in state if key not in own],
        "of another shape": [
            f"{key} {tuple(state[key].shape)}, not {tuple(own[key].shape)}" for key in misfits
        ],
    }
    lines = [f"  {kind}: {some_of(keys, 3)}" for kind, keys in problems.items() if keys]
    if not lines and weights.heads not in (None, heads):
        lines = [f"  they have {weights.heads} attention heads, and the model has {heads}"]
    if lines:
        remedy = (
            "Leave out the model keys to follow them, or set model.follow_weights=true."
            if weights.design
            else "Set model.name to their model."
        )
        raise WeightsError(
            "\n".join([f"The weights in {weights.source} do not fit the model:", *lines, remedy])
        )
