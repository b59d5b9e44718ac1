"""Numbered files, such as train-0000.tar or train-00000-of-00294.parquet: are they all there?"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from vitmask.errors import DataError
from vitmask.terminal import some_of, warn

_NUMBERED = re.compile(r"(.*?)(?<!\d)(\d{1,6})(?:([-_]of[-_](\d{1,6}))(?:-\w+)?)?")


def require_whole_series(files: Iterable[Path]) -> None:
    """Refuses a gap in the numbers, and fewer files than their names say that there are."""
    series = defaultdict[tuple[Path, str, str, str], list[str]](list)
    for file in files:
        if match := _NUMBERED.fullmatch(file.stem):
            series[file.parent, match[1], f"{match[3] or ''}{file.suffix}", match[4] or ""].append(match[2])
    for (folder, prefix, suffix, total), written in series.items():
        numbers = set(map(int, written))
        if min(numbers) > 1 and not total and not any(number.startswith("0") for number in written):
            continue  # such as a year, or an image size
        counts_from_one = int(total) in numbers if total else min(numbers) == 1
        expected = range(counts_from_one, int(total) + counts_from_one if total else max(numbers))
        width = min(map(len, written))
        if missing := [f"{prefix}{n:0{width}d}{suffix}" for n in expected if n not in numbers]:
            raise DataError(
                f"{folder} lacks {some_of(missing, 3)}. Download or copy what is missing. To use only the "
                "files that are there, number them from 0 without a gap"
                + (f" and without {suffix.partition('.')[0]}." if total else ".")
            )
        if counts_from_one and not total:
            warn(f"{folder} has no {prefix}{0:0{width}d}{suffix}. Unless they count from 1, it is missing.")


def require_listed_shards(shards: list[Path]) -> None:
    """timm's shards come with an _info.json that names them all, so a missing last one shows too."""
    info, present = shards[0].with_name("_info.json"), {shard.name for shard in shards}
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):  # none, or another program's
        for split in json.loads(info.read_bytes())["splits"].values():
            if present & (listed := set(split["filenames"])) and (missing := sorted(listed - present)):
                raise DataError(
                    f"{info.parent} lacks {some_of(missing, 3)}. Download or copy what is missing. To use "
                    f"only the shards that are there, remove {info.name}."
                )
