"""The files that label a flat validation folder: Kaggle's, the official devkit and Tiny ImageNet's."""

import codecs
import csv
import io
import tarfile
import zlib
from pathlib import Path

from vitmask.errors import DataError

SOLUTION, DEVKIT, ANNOTATIONS = "LOC_val_solution.csv", "ILSVRC2012_devkit_t12", "val_annotations.txt"
_META, _TRUTH = "meta.mat", "ILSVRC2012_validation_ground_truth.txt"


def find_labels(folders: list[Path]) -> tuple[Path, dict[str, str]] | None:
    """The first label file in these folders, and the class it gives each image's name without extension."""
    for folder in folders:
        for table in (folder / SOLUTION, folder / ANNOTATIONS):
            if table.is_file():
                return table, read_table(table)
        for devkit in (folder / f"{DEVKIT}{suffix}" for suffix in ("", ".tar.gz", ".tar")):
            if devkit.exists():
                return devkit, read_devkit(devkit)
    return None


def read_table(path: Path) -> dict[str, str]:
    """Rows of an image and its class, under Kaggle's header or under none."""
    lines = [line for line in _text(path.read_bytes()).splitlines() if line.strip(' \t,;"')]
    lines = [line for line in lines if not line.lower().startswith("sep=")]  # Excel's hint
    lines = lines[next((i for i, line in enumerate(lines) if "imageid" in line.lower()), 0) :]  # past a title
    delimiter = max(",;\t", key=lines[0].count) if lines and set(lines[0]) & set(",;\t") else " "
    try:
        rows = [
            [cell.strip() for cell in row]
            for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        ]
    except csv.Error as error:
        raise DataError(f"{path} is not a CSV file ({error}). Download it again.") from None
    header = [cell.lower() for cell in rows[0]] if rows else []
    name_column, class_column = 0, 1
    if "imageid" in header and "predictionstring" in header:
        name_column, class_column = header.index("imageid"), header.index("predictionstring")
        rows = rows[1:]
    labels: dict[str, str] = {}
    for row in rows:
        if len(row) <= max(name_column, class_column) or not row[class_column]:
            raise DataError(
                f"{path} has a row without a class: {delimiter.join(row)[:80]!r}. "
                "Each row needs the image (ImageId), and then its class (PredictionString)."
            )
        name, label = Path(row[name_column]).stem, row[class_column].split()[0]
        if labels.setdefault(name, label) != label:
            raise DataError(f"{path} gives {name} two classes, {labels[name]} and {label}. Remove one row.")
    return labels


def read_devkit(path: Path) -> dict[str, str]:
    """The devkit numbers classes in an order of its own, so its ids go through meta.mat."""
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    try:
        if path.is_dir():
            files = {name: (path / "data" / name).read_bytes() for name in (_META, _TRUTH)}
        else:
            with tarfile.open(path) as archive:
                wanted = (member for member in archive if Path(member.name).name in (_META, _TRUTH))
                files = {Path(m.name).name: file.read() for m in wanted if (file := archive.extractfile(m))}
        synsets = loadmat(io.BytesIO(files[_META]), squeeze_me=True)["synsets"].reshape(-1)
        wnids = {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in synsets}
        ids = _text(files[_TRUTH]).split()
        return {f"ILSVRC2012_val_{number:08d}": wnids[int(id)] for number, id in enumerate(ids, start=1)}
    except (
        OSError,
        EOFError,
        KeyError,
        IndexError,
        ValueError,
        tarfile.TarError,
        zlib.error,
        MatReadError,
    ) as error:
        raise DataError(
            f"Cannot read data/{_META} and data/{_TRUTH} from {path} ({error!r}). Download the devkit again."
        ) from None


def _text(content: bytes) -> str:
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if wide else "utf-8-sig", errors="replace")
