"""Label files: tables that give each image its class, as spreadsheets and Kaggle save them.

The column of files is the one that names the images, so a table needs no fixed header or order.
"""

import csv
import io
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from vitmask.data.decoding import is_image_name
from vitmask.data.split_names import split_called, split_named_in
from vitmask.errors import DataError
from vitmask.terminal import some_of

_LABEL_HEADER = re.compile(r"(class|label|category|breed|species|target)(e?s|name|id)?|predictionstring")
_NO_LABEL = {"", "n/a", "#n/a", "nan", "null", "#ref!", "#value!", "#name?"}
_BOXES = re.compile(r"( +\d+){4}( .*)?$")  # they follow the class in Kaggle's ImageNet


class Images:
    """The images that a table may name: by path, by any end of the path, and without the extension."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.paths = list(paths)
        self._by_stem: dict[str, list[int]] = defaultdict(list)
        for number, path in enumerate(self.paths):
            self._by_stem[_parts(path)[0][-1]].append(number)

    def named(self, cell: str, split: str | None = None) -> list[int]:
        """The images that fit a cell best. `split` decides between train/1.png and test/1.png."""
        parts, extension = _parts(cell)

        def fit(number: int) -> tuple[int, bool, bool, bool]:
            path = self.paths[number]
            own, own_extension = _parts(path)
            shared = len(posixpath.commonprefix([parts[::-1], own[::-1]]))
            is_in_split = split_named_in(posixpath.dirname(path)) in (split or "train", None)
            is_as_spelt = posixpath.basename(cell) in (Path(path).name, Path(path).stem)
            return shared, is_in_split, extension == own_extension, is_as_spelt

        if len(found := self._by_stem.get(parts[-1], [])) < 2:
            return found
        best = max(fits := list(map(fit, found)))
        return [number for number, own in zip(found, fits, strict=True) if own == best]

    def has(self, cell: str) -> bool:
        return _parts(cell)[0][-1] in self._by_stem


@dataclass(frozen=True)
class Table:
    """A label file's columns, by their headers, or by their numbers from 1 if it has no header."""

    path: Path
    files: Sequence[str]
    splits: Sequence[str | None]  # each row's, if a column or the file's name tells
    others: dict[str, Sequence[str]]

    def label_column(self, asked: str | None) -> str | None:
        """The column that was asked for, or the only one that can be meant."""
        if asked:
            return next((name for name in self.others if _plain(name) == _plain(asked)), None)
        usual = [name for name in self.others if is_label_header(name)] or list(self.others)
        agree = usual and all(is_same_grouping(self.others[usual[0]], self.others[name]) for name in usual)
        return usual[0] if agree else None

    def has_labels(self, asked: str | None, split: str | None) -> bool:
        """False for Kaggle's lists of test images, which have no labels or the same one all through."""
        if "submission" in self.path.name.lower():
            return False
        is_for_test = split == "test" and len(set(self.splits)) == 1
        return not is_for_test or bool(self.label_column(asked) and len(set(self.labels(asked))) > 1)

    def labels(self, asked: str | None) -> list[str]:
        """Each row's class, or "" if it has none."""
        if (column := self.label_column(asked)) is None:
            raise DataError(
                f"Cannot tell which column of {self.path} holds the class. Beside the files it has "
                f"{some_of(self.others, 12) or 'none'}. Name one with data.label_column=NAME."
            )
        cells = self.others[column]
        if _plain(column) == "predictionstring":
            cells = [_BOXES.sub("", cell) for cell in cells]
        cells = [" ".join(cell.split()) for cell in cells]  # a pasted name may hold a no-break space
        labels = ["" if cell.lower() in _NO_LABEL else re.sub(r"^(\d+)\.0+$", r"\1", cell) for cell in cells]
        spellings: dict[str, str] = {}
        for label in dict.fromkeys(labels):
            if len(label) > 1 and (other := spellings.setdefault(label.casefold(), label)) != label:
                raise DataError(f"{self.path} has the classes {other!r} and {label!r}. Spell them alike.")
        return labels


def read_table(path: Path, images: Images, split: str | None = None) -> Table | None:
    """The table in a file. None if it names none of the images."""
    try:
        text = unicodedata.normalize("NFC", path.read_bytes().decode("utf-8-sig"))
        readings = [_rows(text, delimiter) for delimiter in ",;\t" if delimiter in text] or [_rows(text, ",")]
    except (UnicodeError, csv.Error, OSError) as error:
        raise DataError(f"Cannot read {path}: {error}. Save it as CSV UTF-8, or move it away.") from None
    columns = [(rows, *column) for rows in readings for column in enumerate(zip_longest(*rows, fillvalue=""))]
    ranks = [_rank_as_files(cells, images) for _, _, cells in columns]
    if not columns or not max(ranks)[0]:
        return None
    rows, place, _ = columns[ranks.index(max(ranks))]

    def is_entry(row: list[str]) -> bool:
        return len(row) > place and (images.has(row[place]) or is_image_name(row[place]))

    # Above the header, a title or Excel's `sep=;` fills fewer cells than it does.
    top = rows[: next(number for number, row in enumerate(rows) if is_entry(row))]
    usual = [row for row in reversed(top) if any(map(is_label_header, row))]
    header = max(usual or top, key=lambda row: sum(map(bool, row)), default=[])
    body = [row for row in rows[rows.index(header) + 1 if header else 0 :] if row != header]
    named: dict[str, Sequence[str]] = {}
    for number, cells in enumerate(zip_longest(*body, fillvalue="")):
        name = "".join(header[number : number + 1]) if header else str(number + 1)
        if number == place:
            files = cells
        elif header and number >= len(header) and any(cells):
            row = next(row for row in body if any(row[number:]))
            raise DataError(
                f"{path} has more cells than its header in the row {row}. Put quotes around text."
            )
        elif name and any(cells):  # a column with no header is pandas's index
            named[name if name not in named else f"{name} {number + 1}"] = cells
    splits = [split] * len(files)
    for name, column in list(named.items()):
        if all(map(split_called, set(column))) and not is_label_header(name):
            splits = list(map(split_called, named.pop(name)))
    return Table(path, files, splits, named)


def classes_by_split(
    table: Table, images: Images, column: str | None, *, allow_absent: bool = False
) -> dict[str | None, dict[int, str]]:
    """For each split that a table has, the class of each image, by its number."""
    rows, absent, blank = [], [], []
    for cell, label, split in zip(table.files, table.labels(column), table.splits, strict=True):
        if not label:
            blank += [cell] * (split != "test")
        elif len(numbers := images.named(cell, split)) > 1:
            paths = some_of(images.paths[number] for number in numbers)
            raise DataError(f"{table.path} lists {cell}, which may be any of {paths}. Give its whole path.")
        elif not numbers:
            absent.append(cell or f"an unnamed {label}")
        else:
            rows.append((numbers[0], label, split))
    if blank:
        raise DataError(f"{table.path} has no class for {some_of(map(repr, blank), 3)}. Fill in those rows.")
    if absent and not allow_absent:
        raise DataError(
            f"{table.path} lists {len(absent):,} image(s) that are not there: {some_of(absent, 3)}. "
            "Download or copy them again, or remove their rows."
        )
    # Folders tell the splits only if each is one, since a class may be called train.
    folders = [posixpath.dirname(images.paths[number]) for number, _, _ in rows]
    of_folder = {folder: split_named_in(folder) for folder in set(folders)}
    of_folder = of_folder if all(of_folder.values()) else {}
    found: dict[str | None, dict[int, str]] = defaultdict(dict)
    for (number, label, split), folder in zip(rows, folders, strict=True):
        if (other := found[split or of_folder.get(folder)].setdefault(number, label)) != label:
            raise DataError(
                f"{table.path} gives {images.paths[number]} two classes, {other} and {label}. Remove one row."
            )
    return found


def is_same_grouping(first: Sequence[str], second: Sequence[str]) -> bool:
    """Whether two columns say the same in other words, as a class's name and its number do."""
    return len(set(first)) == len(set(second)) == len(set(zip(first, second, strict=True)))


def _rows(text: str, delimiter: str) -> list[list[str]]:
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    return [cells for row in rows if any(cells := [cell.strip() for cell in row])]


def _rank_as_files(cells: Sequence[str], images: Images) -> tuple[int, bool, bool]:
    """Row numbers and labels may name images such as 7.png too, but fewer, and with no extension."""
    naming = set(filter(images.has, set(cells)))
    return len(naming), any(map(is_image_name, naming)), bool(cells[0])


def _parts(path: str) -> tuple[list[str], str]:
    """A path's folders and stem, and its extension, as they survive Windows and a spreadsheet."""
    *folders, name = unicodedata.normalize("NFC", path).casefold().replace("\\", "/").split("/")
    stem, _, extension = name.rpartition(".") if "." in name and is_image_name(name) else (name, "", "")
    return [*folders, (stem.lstrip("0") or "0") if stem.isdecimal() else stem], extension


def is_label_header(name: str) -> bool:
    return bool(_LABEL_HEADER.fullmatch(_plain(name)))


def _plain(header: str) -> str:
    return re.sub(r"[\W_]", "", header.casefold())
