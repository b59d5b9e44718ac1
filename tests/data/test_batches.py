import random
from dataclasses import replace

import numpy as np
import pytest
import timm.data
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ks_2samp
from torchvision.transforms import Pad, RandomResizedCrop

from tests import datasets
from vitmask.data.batches import Batches, Order
from vitmask.data.factory import open_sample
from vitmask.data.transforms import Patching, Preprocessing, Transform
from vitmask.settings import AugmentSettings

PREPROCESSING = Preprocessing((32, 32), (0.5,) * 3, (0.5,) * 3, "bicubic", 0.875)
EVERYTHING = AugmentSettings.parse(
    {
        "min_crop_area": 0.08,
        "flip": 0.5,
        "rand_augment": "rand-m9-mstd0.5-inc1",
        "erase": 0.5,
        "mixup": 0.8,
        "cutmix": 1.0,
    }
)
PATCHINGS = [None, Patching(4, 64)]


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    return datasets.opened(datasets.folders(tmp_path_factory.mktemp("data"))).train


@given(st.integers(1, 30), st.integers(1, 40), st.integers(1, 3), st.integers(0, 2**40))
def test_every_pass_holds_each_image_equally_often(images, batch_size, repeats, seed):
    order = Order(images, batch_size, seed, repeats)
    steps = [order.at(step) for step in range(images * repeats)]
    assert np.bincount(np.concatenate(steps)).tolist() == [batch_size * repeats] * images
    assert np.array_equal(Order(images, batch_size, seed, repeats).at(len(steps) - 1), steps[-1])


def test_passes_and_seeds_differ_and_repeats_share_a_batch():
    orders = [Order(50, 50, seed).at(step).tolist() for seed in (0, 1) for step in (0, 1)]
    assert len(set(map(tuple, orders))) == 4
    assert set(np.unique(Order(50, 12, 0, repeats=3).at(1), return_counts=True)[1]) == {3}


def mixed(batch):
    """Each image after mixing and without its padding, with its two labels and the partner's share."""
    pixels = batch.mix.apply(batch.pixels.float())
    for place, image in enumerate(pixels):
        image = image if batch.valid is None else image[batch.valid[place]]
        labels = batch.labels[[place, int(batch.mix.partner[place])]]
        yield image.tolist(), labels.tolist(), batch.mix.share[place].item()


@pytest.mark.parametrize("patching", PATCHINGS)
@pytest.mark.parametrize("step", range(4))
def test_slices_of_a_step_add_up_to_the_whole(split, patching, step):
    batches, order = Batches(split, Transform(PREPROCESSING, EVERYTHING, patching), range(3)), Order(24, 9, 0)
    whole = list(mixed(batches.for_training(order, step, range(9))))
    for size in (1, 3):
        slices = [
            batches.for_training(order, step, range(start, start + size)) for start in range(0, 9, size)
        ]
        assert [image for batch in slices for image in mixed(batch)] == whole


@pytest.mark.parametrize("patching", PATCHINGS)
@pytest.mark.parametrize("kind", ["mixup", "cutmix"])
def test_a_label_is_shared_as_the_pixels_are(split, patching, kind):
    batches = Batches(
        split, Transform(PREPROCESSING, AugmentSettings.parse(dict(**{kind: 1.0})), patching), range(3)
    )
    shares = []
    for step in range(5):
        batch = batches.for_training(Order(24, 2, 0), step, range(2))
        black_and_white = torch.stack([torch.zeros_like(batch.pixels[0]), torch.ones_like(batch.pixels[0])])
        image, _, share = next(mixed(batch._replace(pixels=black_and_white)))
        assert np.mean(image) == pytest.approx(share, abs=1e-6)
        shares.append(share)
    assert len(set(shares)) > 3


@pytest.mark.parametrize("size", [(500, 375), (333, 500), (100, 90)])
def test_evaluation_matches_timm(size):
    image = datasets.picture(0, size)
    ours = Transform(replace(PREPROCESSING, size=(224, 224)), AugmentSettings.parse({}), None).for_evaluation(
        np.array(image)
    )
    theirs = timm.data.create_transform(224, interpolation="bicubic", crop_pct=0.875, use_prefetcher=True)(
        image
    )
    assert np.abs(ours.astype(int) - np.asarray(theirs).transpose(1, 2, 0)).max() <= 2


def test_random_crops_are_distributed_as_torchvisions(monkeypatch):
    transform, image = (
        Transform(PREPROCESSING, AugmentSettings.parse({"min_crop_area": 0.08}), None),
        np.zeros((375, 500, 3), np.uint8),
    )
    monkeypatch.setattr(transform, "_resize", lambda image, size: image)
    ours = np.array([transform.crop(image, random.Random(seed)).shape[:2] for seed in range(2000)])
    theirs = np.array(
        [RandomResizedCrop.get_params(torch.empty(375, 500), (0.08, 1), (3 / 4, 4 / 3))[2:] for _ in ours]
    )
    assert ks_2samp(ours.prod(1), theirs.prod(1)).pvalue > 0.01
    assert ks_2samp(ours[:, 0] / ours[:, 1], theirs[:, 0] / theirs[:, 1]).pvalue > 0.01


@given(
    st.sampled_from([1, 2, 31, 700, 9000]),
    st.sampled_from([1, 5, 32, 400]),
    st.sampled_from(PATCHINGS),
    st.integers(0, 99),
)
def test_any_shape_of_image_comes_out_usable(height, width, patching, seed):
    transform, image = Transform(PREPROCESSING, EVERYTHING, patching), np.zeros((height, width, 3), np.uint8)
    rng = random.Random(seed)
    for result in (
        transform.for_evaluation(image),
        transform.augment_crop(transform.crop(image, rng), rng)[0],
    ):
        rows, columns, channels = result.shape
        assert channels == 3
        assert (rows % 4, columns % 4) == (0, 0)
        assert 0 < rows * columns <= 32 * 32 if patching else rows == columns == 32


@pytest.mark.parametrize("size", [(375, 500), (500, 200), (2000, 3000), (130, 170)])
def test_native_images_keep_their_shape(size):
    height, width = Patching(16, 196).target(size, size)
    assert height / width == pytest.approx(size[0] / size[1], rel=0.1)
    assert min(size[0] * size[1], 0.8 * 224 * 224) <= height * width <= 224 * 224


def test_the_sample_is_balanced_and_native_batches_have_real_padding():
    sample = open_sample(outlined=True)
    assert np.bincount(sample.train.labels).tolist() == [600] * 10
    assert np.bincount(sample.val.labels).tolist() == [1000] * 10
    assert all(sample.val.pixels(index).size for index in range(10_000))
    assert open_sample(1000).val.fingerprint() == "22489d4842e74e85"  # as stored runs have it
    batch = Batches(
        sample.val, Transform(PREPROCESSING, AugmentSettings.parse({}), Patching(4, 49)), range(10)
    ).for_evaluation(range(1000))
    assert 0.2 < 1 - batch.valid.float().mean() < 0.4


def test_pad_and_crop_gives_the_crops_of_torchvisions_padding():
    image = np.array(datasets.picture(0, (32, 32)))
    preprocessing = replace(PREPROCESSING, crop_pct=1.0)
    transform = Transform(preprocessing, AugmentSettings.parse({"pad": 2}), None)
    padded = np.array(Pad(2)(datasets.picture(0, (32, 32))))
    crops = {padded[top : top + 32, left : left + 32].tobytes() for top in range(5) for left in range(5)}
    assert {transform.crop(image, random.Random(seed)).tobytes() for seed in range(300)} == crops


def test_a_batch_leaves_the_global_generators_as_they_were(split):
    def draws_after(work):
        random.seed(1), np.random.seed(1), work()
        return random.random(), np.random.rand()

    batches = Batches(split, Transform(PREPROCESSING, EVERYTHING, None), range(3))
    assert draws_after(lambda: batches.for_training(Order(24, 9, 0), 0, range(9))) == draws_after(int)
