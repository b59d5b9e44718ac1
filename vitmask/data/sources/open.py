"""Open the data set that the `data` settings describe."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from vitmask.data.sources.dataset import Dataset
from vitmask.data.sources.files import open_files
from vitmask.data.sources.sample import open_sample
from vitmask.data.sources.subsets import with_classes, with_train_fraction
from vitmask.data.sources.torch_datasets import from_torch_datasets
from vitmask.settings import DataSettings
from vitmask.targets import short_name


def open_dataset(
    data: DataSettings, own: Any = None, *, need_train: bool = True, outlined: bool = False
) -> Dataset:
    """The bundled sample, a folder or the user's Datasets, narrowed to the subset that `data` asks for.

    Args:
        own: The user's training and validation Dataset, if the data is theirs.
        need_train: Whether to open the training split too.
        outlined: Give the sample's images different shapes, for native input.
    """
    if data.target or own is not None:
        dataset = from_torch_datasets(own, short_name(data.target or "Your data"), need_train=need_train)
    elif data.root is None:
        dataset = open_sample(outlined=outlined, need_train=need_train)
    else:
        options: dict[str, Any] = {"max_pixels": data.max_pixels, "val_split": data.val_split}
        dataset = open_files(Path(data.root), need_train=need_train, **options)
    if data.classes_are_indices:
        dataset = replace(dataset, indexed_heads=range(sys.maxsize))
    if data.classes is not None:
        dataset = with_classes(dataset, data.classes)
    if data.train_fraction < 1:
        dataset = with_train_fraction(dataset, data.train_fraction, data.subset_seed)
    return dataset
