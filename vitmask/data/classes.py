"""Class names: their order, ImageNet's, and which output of a classifier stands for which class."""

import functools
import re
from collections import Counter
from collections.abc import Container, Iterable, Sequence

IMAGENET_OUTPUTS = 1000
MAX_CLASSES = 1_000_000
_WORDNET_ID = re.compile(r"n\d{8}(?!\d)")


def in_label_order(names: Iterable[str]) -> list[str]:
    """The class names, sorted as torchvision sorts them, or by value if all are numbers."""
    unique = set(names)
    return sorted(unique, key=lambda name: (int(name), name)) if all_numbers(unique) else sorted(unique)


def all_numbers(names: Iterable[str]) -> bool:
    return all(name.isdecimal() for name in names)


def are_indices(names: Sequence[str]) -> bool:
    """Whether the names count from 0 without a gap."""
    return all(name.isdecimal() and int(name) == index for index, name in enumerate(names))


@functools.cache
def imagenet_classes() -> list[str]:
    """ImageNet's WordNet ids, in the order of its labels."""
    from timm.data import ImageNetInfo

    return list(ImageNetInfo("imagenet-1k").label_names())


def as_imagenet(names: Sequence[str]) -> list[str]:
    """The WordNet ids if these are ImageNet's 1,000 classes in order, however worded. Otherwise the names."""
    if len(names) == IMAGENET_OUTPUTS:
        agreeing = sum(_wordnet_id(name) == own for name, own in zip(names, imagenet_classes(), strict=True))
        if agreeing > IMAGENET_OUTPUTS // 2:
            return imagenet_classes()
    return list(names)


def readable_names(head_classes: list[str] | None, outputs: int) -> list[str]:
    """A name for each output of a classifier, with ImageNet's WordNet ids put into words."""
    from timm.data import ImageNetInfo

    if outputs == IMAGENET_OUTPUTS and head_classes is None:
        head_classes = imagenet_classes()
    words = dict(zip(imagenet_classes(), ImageNetInfo("imagenet-1k").label_descriptions(), strict=True))
    names = head_classes or list(map(str, range(outputs)))
    return [f"{name} {words[name]}" if name in words else name for name in names]


def head_indices(
    classes: list[str],
    outputs: int,
    head_classes: list[str] | None = None,
    *,
    indexed_heads: Container[int] = (),
    by_common_name: bool = True,
) -> list[int] | None:
    """For each of the data's classes, the output that stands for it; None unless that is certain.

    Args:
        head_classes: Names the outputs where that is known. An unnamed 1,000-way head is ImageNet's.
        indexed_heads: The sizes of head of whose outputs the data's labels are known to be indices.
        by_common_name: Whether `jaguar` alone, or the numbers 0 to 999, are enough to mean ImageNet's.
    """
    is_unnamed = head_classes is None or (are_indices(head_classes) and outputs in indexed_heads)
    names = imagenet_classes() if is_unnamed and outputs == IMAGENET_OUTPUTS else head_classes or []
    classes, names = as_imagenet(classes), as_imagenet(names)
    if indices := _positions(classes, names):
        return indices
    if all_numbers(classes) and max(map(int, classes)) < outputs:
        is_all_of_imagenet = len(classes) == outputs == IMAGENET_OUTPUTS and names == imagenet_classes()
        if outputs in indexed_heads or (is_all_of_imagenet and by_common_name):
            return [int(name) for name in classes]
    if names:
        ids, head_ids = ([_wordnet_id(name) for name in listed] for listed in (classes, names))
        is_beyond_doubt = any(_WORDNET_ID.match(name) or "," in name for name in classes)
        if (by_common_name or is_beyond_doubt) and (indices := _positions(ids, head_ids)):
            return indices
    is_vouched_for = is_unnamed and outputs in indexed_heads and not all_numbers(classes)
    return list(range(outputs)) if len(classes) == outputs and (is_vouched_for or not names) else None


def _positions(wanted: list[str], names: list[str]) -> list[int] | None:
    """Where each stands among `names`, as it is spelt or else plainly. None unless each has its own place."""
    for spelling in (str, _plain):
        position = _unambiguous([(spelling(name), index) for index, name in enumerate(names)])
        found = [position[name] for name in map(spelling, wanted) if name in position]
        if len(set(found)) == len(wanted):
            return found
    return None


def _wordnet_id(name: str) -> str:
    """The WordNet id of `n01440764`, `tench, Tinca tinca` or `tench`. Any other name stays as it is."""
    if match := _WORDNET_ID.match(name):
        return match[0]
    label = _imagenet_labels().get(_plain(name))
    return name if label is None else imagenet_classes()[label]


@functools.cache
def _imagenet_labels() -> dict[str, int]:
    from timm.data import ImageNetInfo

    described = list(enumerate(ImageNetInfo("imagenet-1k").label_descriptions()))
    short = _unambiguous([(_plain(text.partition(",")[0]), label) for label, text in described])
    return short | _unambiguous([(_plain(text), label) for label, text in described if "," in text])


def _unambiguous(pairs: list[tuple[str, int]]) -> dict[str, int]:
    counts = Counter(name for name, _ in pairs)
    return {name: index for name, index in pairs if counts[name] == 1}


def _plain(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").split())
