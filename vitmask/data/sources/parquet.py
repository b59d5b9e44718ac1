"""Read Hugging Face's parquet files, for `vitmask pack`."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vitmask.data.sources.classes import as_imagenet
from vitmask.data.sources.layouts import names_split, parquet_files
from vitmask.data.sources.series import require_whole_series
from vitmask.errors import DataError


def parquet_splits(root: Path) -> dict[str, list[Path]]:
    files = parquet_files(root)
    splits = {
        split: [f for f in files if names_split(os.path.relpath(f, root), split)]
        for split in ("train", "val")
    }
    if not splits["val"]:
        raise DataError(
            f"No parquet file in {root} has val or validation in its name. Rename the ones to score on."
        )
    require_whole_series([*splits["train"], *splits["val"]])
    return {split: paths for split, paths in splits.items() if paths}


def parquet_classes(files: list[Path]) -> list[str]:
    """The names that the files declare, or else the indices as they stand."""
    highest, declared = 0, dict[tuple[str, ...], Path]()
    for path in files:
        labels = _open(path).read(["label"])["label"].to_pylist()
        if not all(isinstance(label, int) and label >= 0 for label in labels):
            raise DataError(f"{path} has rows without a class index in `label`. Leave unlabelled files out.")
        highest = max([highest, *labels])
        if names := _declared_classes(path):
            declared.setdefault(names, path)
    if not declared:
        return [str(label) for label in range(highest + 1)]
    (names, first), *others = declared.items()
    if others:
        raise DataError(f"{first} and {others[0][1]} list different classes. Pack one data set at a time.")
    if highest >= len(names):
        raise DataError(
            f"The files hold the label {highest}, but {first} names {len(names):,} classes. Export again."
        )
    counts = Counter(classes := as_imagenet(names))
    return [name if counts[name] == 1 else f"{name} ({label})" for label, name in enumerate(classes)]


def _declared_classes(path: Path) -> tuple[str, ...]:
    metadata = json.loads((_open(path).schema_arrow.metadata or {}).get(b"huggingface", b"{}"))
    return tuple(map(str, metadata.get("info", {}).get("features", {}).get("label", {}).get("names", [])))


def parquet_rows(path: Path) -> Iterator[tuple[str, bytes, int]]:
    """Each row's file name, content and label."""
    for batch in _open(path).iter_batches(batch_size=64, columns=["image", "label"]):
        for row in batch.to_pylist():
            image = row["image"] if isinstance(row["image"], dict) else {"bytes": row["image"]}
            yield image.get("path") or "image", image.get("bytes") or b"", row["label"]


def _open(path: Path) -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise DataError("Reading parquet needs pyarrow, the `parquet` extra: pip install pyarrow") from None
    try:
        file = pyarrow.parquet.ParquetFile(path)
    except (OSError, ValueError) as error:
        raise DataError(f"{path} is not a whole parquet file ({error}). Download it again.") from None
    if not {"image", "label"} <= set(file.schema_arrow.names):
        raise DataError(f"{path} has the columns {file.schema_arrow.names}. Name them `image` and `label`.")
    return file
