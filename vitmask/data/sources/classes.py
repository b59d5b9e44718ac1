"""Which output of a classifier stands for which class."""

import functools
from collections.abc import Iterable


def in_label_order(names: Iterable[str]) -> list[str]:
    """Sorted as torchvision sorts them, except that folders 0 to 999 keep their numbers."""
    unique = set(names)
    return sorted(unique, key=lambda name: (int(name), name)) if _all_numbers(unique) else sorted(unique)


@functools.cache
def imagenet_classes() -> list[str]:
    from timm.data import ImageNetInfo

    return list(ImageNetInfo("imagenet-1k").label_names())


def head_indices(classes: list[str], outputs: int, head_classes: list[str] | None = None) -> list[int] | None:
    """For each of the data's classes, the output that stands for it; None if the head is for other classes.

    `head_classes` names the outputs where that is known. An unnamed 1,000-way head is ImageNet's.
    """
    if head_classes is not None and _all_numbers(head_classes) and not set(classes) <= set(head_classes):
        head_classes = None  # bare indices, as shards have, say nothing about meaning
    names = head_classes or (imagenet_classes() if outputs == 1000 else [])
    position = {name: index for index, name in enumerate(names)}
    if all(name in position for name in classes):
        return [position[name] for name in classes]
    if _all_numbers(classes) and max(map(int, classes)) < outputs:
        return [int(name) for name in classes]
    return list(range(outputs)) if head_classes is None and len(classes) == outputs else None


def _all_numbers(names: Iterable[str]) -> bool:
    return all(name.isdecimal() for name in names)
