"""How the splits are spelt in the names of folders, files and cells."""

import re

WHOLE = "all"  # the images of a data set that has no splits
_SPELLINGS = {
    "train": ("train", "training"),
    "val": ("val", "validation", "valid"),
    "test": ("test", "testing"),
}


def spellings(split: str) -> tuple[str, ...]:
    return _SPELLINGS.get(split, (split.lower().rstrip("/"),))


def split_called(name: str) -> str | None:
    """The split that a whole name means: `val` for `Validation`."""
    return next((split for split, names in _SPELLINGS.items() if name.lower() in names), None)


def names_split(name: str, split: str) -> bool:
    """Whether one of the words in a name, such as `trainLabels.csv`, is a spelling of the split."""
    words = {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}
    return not words.isdisjoint(spellings(split))


def split_named_in(name: str) -> str | None:
    """The one split that a name mentions."""
    named = [split for split in _SPELLINGS if names_split(name, split)]
    return named[0] if len(named) == 1 else None
