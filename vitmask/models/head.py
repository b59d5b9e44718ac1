"""The classifier's head: whether loaded weights keep theirs, and which output stands for which class."""

from collections.abc import Container
from dataclasses import dataclass
from functools import partial

from vitmask.data.sources.classes import IMAGENET_OUTPUTS, all_numbers, head_indices, imagenet_classes
from vitmask.errors import ConfigError, WeightsError
from vitmask.models.weights import Weights
from vitmask.settings import ModelSettings
from vitmask.terminal import some_of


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
            "fine-tune it with `vitmask train`." + index_hint(classes, loaded or 0)
        )
    outputs = model.num_classes or len(classes)
    if outputs == len(classes):
        return Head(outputs, list(range(outputs)), classes, is_new=True)
    if outputs == IMAGENET_OUTPUTS and (indices := find(outputs)) is not None:
        return Head(outputs, indices, imagenet_classes(), is_new=True)
    raise ConfigError(
        f"model.num_classes={outputs} does not fit the data's {len(classes):,} classes. Leave it out; "
        "it is for training a subset of ImageNet with the whole 1,000-way head."
        + index_hint(classes, outputs if outputs == IMAGENET_OUTPUTS else 0)
    )


def index_hint(classes: list[str], outputs: int) -> str:
    if not all_numbers(classes) or max(map(int, classes)) >= outputs:
        return ""
    return " If those numbers are the indices of the head's outputs, set data.classes_are_indices=true."
