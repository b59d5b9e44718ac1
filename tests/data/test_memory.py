"""Decoding once: the same pixels, from files that are read once by all processes together."""

import multiprocessing
import pickle
import shutil

import numpy as np
import pytest

from tests import datasets
from vitmask.data.decoding import UnreadableImageError
from vitmask.data.memory import KeptSplit, kept_if_it_fits
from vitmask.training import ImageDataModule


@pytest.fixture
def files(tmp_path):
    return datasets.opened(datasets.folders(tmp_path / "data")).train


def every_image(split):
    return [split.pixels(index) for index in range(len(split.labels))]


def test_what_a_worker_has_decoded_needs_no_file_and_larger_images_still_do(files, tmp_path):
    expected = every_image(files)
    room = sorted(image.size for image in expected)[-1] - 1
    kept = KeptSplit(files, room)
    assert np.array_equal(pickle.loads(pickle.dumps(kept)).pixels(0), expected[0])
    (worker := multiprocessing.get_context("fork").Process(target=every_image, args=(kept,))).start()
    worker.join()
    shutil.rmtree(tmp_path / "data")
    assert any(image.size <= room for image in expected)
    for index, image in enumerate(expected):
        if image.size <= room:
            kept.pixels(index).fill(0)  # as erasing does
            assert np.array_equal(kept.pixels(index), image)
        else:
            with pytest.raises(UnreadableImageError):
                kept.pixels(index)


def test_only_images_that_fit_are_kept(files):
    assert kept_if_it_fits(files, 100) is files
    assert isinstance(kept_if_it_fits(files, 10**6), KeptSplit)


def test_only_images_larger_than_the_model_needs_are_worth_shrinking(files, tmp_path):
    for size, expected in ((8, True), (224, False)):
        (data := ImageDataModule(tmp_path / "data", size, 4, crop_pct=1.0)).setup("fit")
        assert (f"--short-side {size}" in data.what_would_help(0.5)) == expected


def test_only_the_first_pass_fills_the_memory(files, tmp_path):
    (data := ImageDataModule(tmp_path / "data", 8, 4)).setup("fit")
    for number in range(data.epoch_steps + 1):
        assert data.is_filling_memory
        data.on_before_batch_transfer(data.training[number], 0)
    assert not data.is_filling_memory
