"""RandAugment on the device, against timm's on Pillow."""

import random
from unittest import mock

import numpy as np
import pytest
import torch
from lightning.pytorch.utilities import move_data_to_device

from tests import datasets
from tests.commands import assert_same_run, record, train
from vitmask.data.batches import Batches, Normalizer, Order
from vitmask.data.device_augment import Edits
from vitmask.data.factory import open_sample
from vitmask.data.transforms import Preprocessing, Transform
from vitmask.settings import AugmentSettings

SIZE = 40, 56


def transform(policy, interpolation="bicubic", **augment):
    preprocessing = Preprocessing(SIZE, (0.2, 0.5, 0.9), (0.2,) * 3, interpolation, 1.0)
    with mock.patch("vitmask.data.transforms._SMALL_PIXELS", 0):  # or the host too would go by the batch
        return Transform(preprocessing, AugmentSettings.parse({"rand_augment": policy, **augment}), None)


@pytest.fixture(scope="module")
def images():
    images = [np.array(datasets.picture(seed, SIZE[::-1])) for seed in range(200)]
    images = [image + np.random.default_rng(0).integers(0, 4, image.shape, np.uint8) for image in images]
    for image in images[::5]:
        image[..., 0] = 77  # a channel with nothing to stretch or equalise
    return images


def differences(images, policy, interpolation, **augment):
    """Each image's kinds of edit, and how far its pixels are from those that the host makes."""
    on_host, planned = (
        [one.augment_crop(image.copy(), random.Random(seed)) for seed, image in enumerate(images)]
        for one in (transform(policy, interpolation, on_device=where, **augment) for where in (False, True))
    )
    pixels, edits = zip(*planned, strict=True)
    edited = Edits.of(edits).apply(torch.from_numpy(np.stack(pixels))).numpy().astype(int)
    for own, ours, (theirs, _) in zip(edits, edited, on_host, strict=True):
        yield {edit.kind for edit in own}, abs(ours - theirs)


@pytest.mark.parametrize(
    ("policy", "interpolation"),
    [("rand-m9-n1-p1-mstd0.5-inc1", "bicubic"), ("rand-m7-n1-p1-mstd101", "bilinear")],
)
def test_each_operation_is_pillows(images, policy, interpolation):
    seen = set()
    for image, ((kind,), difference) in zip(images, differences(images, policy, interpolation), strict=True):
        seen.add(kind)
        if kind == "bicubic":
            # Pillow's kernel has a = -1 and torch's -0.75, which is worth an eighth of each axis's slope.
            slopes = [abs(slope).max() for slope in np.gradient(image.astype(int), axis=(0, 1))]
            assert difference.mean() < 1
            assert difference.max() <= 1.5 + sum(slopes) / 8
        else:
            assert difference.max() <= (kind in ("bilinear", "AutoContrast"))
    assert seen == {interpolation, "Table", "AutoContrast", "Equalize", "Color", "Contrast", "Sharpness"}


def test_operations_and_erasing_come_in_the_hosts_order(images):
    found = differences(images, "rand-m9-n3-inc1", "bicubic", erase=0.5, flip=0.5)
    exact = [(kinds, difference) for kinds, difference in found if not kinds & {"bicubic", "AutoContrast"}]
    assert sum(len(kinds) > 2 and "Erase" in kinds for kinds, _ in exact) > 3
    assert not any(difference.any() for _, difference in exact)


def test_an_image_is_the_same_in_any_slice_and_nothing_is_read_back():
    steps = transform("rand-m9-n3-inc1", on_device=True, erase=0.5, mixup=0.8, min_crop_area=0.3)
    batches, order = Batches(open_sample().train, steps, range(10)), Order(6000, 60, 0)
    whole = batches.for_training(order, 3, range(60))
    slices = [batches.for_training(order, 3, range(start, start + 5)) for start in range(0, 60, 5)]
    normalise = Normalizer(steps)
    assert torch.equal(torch.cat([normalise(batch)[0] for batch in slices]), normalise(whole)[0])
    assert normalise(move_data_to_device(whole, "meta"))[0].shape == (60, 3, *SIZE)


def test_the_choice_is_recorded_and_workers_change_nothing(tmp_path):
    choice = ["augment=standard", "augment.on_device=true", "augment.erase=0.5"]
    alone = train(tmp_path / "alone", *choice)
    assert_same_run(train(tmp_path / "helped", *choice, "data.workers=1"), alone)
    assert record(alone)["config"]["augment"]["on_device"] is True
