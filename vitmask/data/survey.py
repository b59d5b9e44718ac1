"""A survey of a split: each image's digest and traits, for which every file is read once.

It is cached by each file's path, size and times, so later runs read only the files that have changed.
"""

import hashlib
import math
import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vitmask.atomic import atomic_write
from vitmask.data.cache import cache_file, one_writer, stamp_of
from vitmask.data.decoding import Decoder, Traits, UnreadableImageError, quiet_pillow, traits_of, white_for
from vitmask.errors import DataError
from vitmask.settings import DataSettings
from vitmask.terminal import progress

SURVEY = np.dtype([("digest", "<u8"), ("turned", "?"), ("transparent", "?"), ("peak", "<f4")])
UNKNOWN = 0, *Traits()  # the row of an image that was not read
_CACHED = np.dtype([("stamp", "<u8"), ("row", SURVEY)])
_READERS, _FILES_AT_A_TIME = 8, 256
_CLOCK_TICK = 2 * 10**9  # in ns: a file system may give two edits this close the same time


class Place(NamedTuple):
    """Where an image's bytes lie: in a whole file, or in a part of a tar."""

    path: str
    offset: int = 0
    size: int | None = None

    def read(self) -> bytes:
        try:
            with open(self.path, "rb", buffering=0) as file:
                return (
                    file.readall() if self.size is None else os.pread(file.fileno(), self.size, self.offset)
                )
        except OSError as error:
            raise UnreadableImageError(error.strerror) from None


def digest_of(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def survey_files(key: str, place: Callable[[int], Place], wanted: np.ndarray, max_pixels: int) -> np.ndarray:
    """(N,) of SURVEY, for the images at `place(0)` and so on, that are `wanted`. `key` names its cache."""
    path, found = cache_file([key, str(max_pixels)], ".survey"), np.empty(len(wanted), _CACHED)
    found["stamp"], found["row"] = np.fromiter(_stamps(map(place, range(len(wanted)))), np.uint64), UNKNOWN
    if (wanted & _fill_from(path, found)).any():
        with one_writer(path) as may_write:
            try:
                _read(place, np.flatnonzero(wanted & _fill_from(path, found)), found["row"], max_pixels)
            finally:  # so that Ctrl-C loses nothing
                if may_write:
                    _save(path, found)
    found["row"][~wanted] = UNKNOWN
    return found["row"].copy()


def decoder_for(data: DataSettings, surveys: Iterable[np.ndarray], *, upright: bool = True) -> Decoder:
    """The decoder of a data set with those splits. `upright` holds unless `data` says otherwise."""
    if data.legacy_reading:
        return Decoder(data.max_pixels, upright=False, legacy=True)
    upright = upright if data.exif_orientation is None else data.exif_orientation
    return Decoder(data.max_pixels, upright, float(data.white_level or _white_level(surveys) or 0) or None)


def _white_level(surveys: Iterable[np.ndarray]) -> float | None:
    """The one white level of all images with more than 8 bits. None if there is no such image."""
    peaks = np.concatenate([survey["peak"] for survey in surveys])
    if not len(peaks := peaks[~np.isnan(peaks)]):
        return None
    white = white_for(highest := float(peaks.max()))
    usual = float(np.quantile(peaks, 0.99, method="higher"))
    if (white > 255 and usual < white / 16) or (white > 1 and ((peaks > 0) & (peaks <= 1)).any()):
        raise DataError(
            f"The images have no scale in common: the brightest value of one is {highest:,.4g}, and that of "
            f"another only {peaks[peaks > 0].min():,.4g}. Save them with one scale, or set data.white_level "
            f"to the value that is white, such as {white_for(usual):g}."
        )
    return white


def _stamps(places: Iterable[Place]) -> Iterable[int]:
    """For each place, a number that changes with any edit. It is 0 where that cannot be relied on."""
    status, settled = lru_cache(1)(stamp_of), time.time_ns() - _CLOCK_TICK
    for place in places:
        stamp = status(place.path)
        yield digest_of(repr((*place, stamp)).encode()) if stamp and stamp[1] < settled else 0


def _fill_from(path: Path, found: np.ndarray) -> np.ndarray:
    """Copy the rows that the cache has, and return which are still unknown."""
    with suppress(OSError, ValueError, EOFError, IndexError):  # it is missing, damaged or empty
        cached = np.load(path)
        nearest = cached.take(np.searchsorted(cached["stamp"], found["stamp"]), mode="clip")
        is_cached = nearest["stamp"] == found["stamp"]
        found[is_cached] = nearest[is_cached]
    return found["row"]["digest"] == 0


def _read(place: Callable[[int], Place], indices: np.ndarray, rows: np.ndarray, max_pixels: int) -> None:
    def read_some(some: np.ndarray) -> None:
        for index in some.tolist():
            with suppress(UnreadableImageError):
                content = place(index).read()
                rows[index] = digest_of(content), *traits_of(content, max_pixels)

    parts = np.array_split(indices, math.ceil(len(indices) / _FILES_AT_A_TIME) or 1)
    title = "Reading each image once"
    with quiet_pillow(), ThreadPoolExecutor(_READERS) as pool, progress(title, len(indices)) as update:
        try:
            for done, _ in enumerate(pool.map(read_some, parts), start=1):
                update(done * len(indices) // len(parts))
        finally:
            pool.shutdown(cancel_futures=True)


def _save(path: Path, found: np.ndarray) -> None:
    known = found[(found["stamp"] != 0) & (found["row"]["digest"] != 0)]
    with atomic_write(path) as file:
        np.save(file, known[np.argsort(known["stamp"])])
