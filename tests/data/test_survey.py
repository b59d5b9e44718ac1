"""What reading every image once gives: one way to decode a data set, and its fingerprint."""

import os
import random
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.datasets import ImageFolder

from tests import datasets
from tests.commands import interrupted, record, resumed, train
from tests.datasets import WNIDS, encoded, opened, picture, png16, write
from vitmask.cli.main import main
from vitmask.data import survey
from vitmask.data.dataset import full_fingerprint
from vitmask.data.factory import open_images
from vitmask.errors import DataError
from vitmask.runs.upgrade import align_fingerprints
from vitmask.settings import DataSettings
from vitmask.training import ImageDataModule


def turned(plain):
    (exif := Image.Exif())[0x0112] = 6
    return encoded(Image.fromarray(np.rot90(plain)), "PNG", exif=exif)


FORMS = {
    "turned": turned,
    "alpha": lambda plain: encoded(Image.fromarray(np.dstack([np.full_like(plain, 255), plain])), "PNG"),
    "12 bits": lambda plain: png16(plain[..., None].repeat(3, 2).astype(int) * 16),
}
# The last is so dark that, by itself, it would pass for 8 bits.
PLAIN = [np.array(picture(seed).convert("L")) // (20 if seed == 3 else 1) for seed in range(4)]


def saved_as(form, root, classes="ab"):
    for number, plain in enumerate(PLAIN):
        write(
            root / ("val" if number == 3 else "train") / classes[number % 2] / f"{number}.png",
            FORMS[form](plain),
        )
    return root


@pytest.mark.parametrize("form", FORMS)
def test_every_way_in_gives_the_plain_picture(form, tmp_path):
    root, packed, small = saved_as(form, tmp_path / "data"), tmp_path / "packed", tmp_path / "small"
    assert (
        main(["pack", str(root), str(packed)])
        == main(["pack", str(root), str(small), "--short-side=15"])
        == 0
    )
    own = [ImageFolder(root / split, loader=Image.open) for split in ("train", "train")]
    own[1].samples, own[1].targets = [(file := root / "val/b/3.png", 1)], [1]
    predicted = open_images([file], 2, DataSettings.parse({}), opened(root).white_level)
    for dataset in (
        opened(root),
        opened(root, need_train=False),
        opened(packed),
        ImageDataModule(own).dataset,
        predicted,
    ):
        assert np.array_equal(dataset.val.pixels(0), np.dstack([PLAIN[3]] * 3))
    shrunk = Image.fromarray(opened(small).val.pixels(0)[..., 0])
    assert shrunk.size == ((40, 30) if form == "12 bits" else (20, 15))
    assert np.abs(np.asarray(shrunk, float) - Image.fromarray(PLAIN[3]).resize(shrunk.size)).max() <= 2
    assert opened(root, legacy_reading=True).val.fingerprint() != opened(root).val.fingerprint()


def test_only_imagenets_own_images_and_configs_ignore_the_orientation(tmp_path):
    imagenet, mine = saved_as("turned", tmp_path / "imagenet", WNIDS), saved_as("turned", tmp_path / "mine")
    assert opened(imagenet, name="imagenet").val.pixels(0).shape == (40, 30, 3)
    for dataset in (
        opened(imagenet),
        opened(mine, name="imagenet"),
        opened(imagenet, name="imagenet", exif_orientation=True),
    ):
        assert dataset.val.pixels(0).shape == (30, 40, 3)


def test_one_image_of_another_scale_does_not_blacken_the_rest(tmp_path):
    for number in range(150):
        write(
            tmp_path / "ab"[number % 2] / f"{number}.png",
            png16(np.full((1, 1, 1), 800 + number if number else 65535)),
        )
    with pytest.raises(DataError, match=r"set data.white_level .* such as 1023"):
        opened(tmp_path)
    assert opened(tmp_path, white_level=1023).val.pixels(0).min() >= 200


def test_a_run_predicts_on_its_own_scale_and_notices_an_edit(tmp_path, capfd):
    root = saved_as("12 bits", tmp_path / "data")
    run = resumed(interrupted(tmp_path / "run", 2, *datasets.on(root)))
    assert record(run)["preprocessing"]["white_level"] == 4095
    write(plain := tmp_path / "plain.png", encoded(Image.fromarray(PLAIN[3]), "PNG"))
    said = []
    for file in (plain, root / "val/b/3.png"):
        capfd.readouterr()
        assert main(["predict", str(run), str(file)]) == 0
        said.append(capfd.readouterr().out.replace(str(file), "").split())
    assert said[0] == said[1]
    train(run, *datasets.on(root), "data.white_level=65535", expect=1)
    assert "the training data was" in capfd.readouterr().err
    for name in "ab":
        write(tmp_path / "dark" / name / "0.png", png16(np.full((8, 8, 3), 900, np.uint16)))
    scoring = ["eval", str(run), f"data.root={tmp_path / 'dark'}", f"hydra.run.dir={tmp_path / 'scored'}"]
    assert main(scoring) == 1
    assert "4095 was white when" in capfd.readouterr().err
    assert main([*scoring, "data.white_level=4095"]) == 0


def edit_in_place(path, old, new):
    before = path.stat()
    with path.open("r+b") as file:
        file.write(path.read_bytes().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("form", ["files", "tar", "ImageFolder"])
def test_the_fingerprint_sees_any_edit_and_reads_each_file_once(form, tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "_CLOCK_TICK", 0)
    pixel = encoded(picture(0, (1, 1)), "BMP")
    members = [(f"{'ab'[n > 299]}/{n:03d}.bmp", pixel + b"<%d>" % n) for n in range(600)]
    root, edited = tmp_path / "data", "train/a/001.bmp"
    if form == "tar":
        labels = [(name.replace("bmp", "cls"), b"%d" % (name[0] == "b")) for name, _ in members]
        write(root / (edited := "train-0.tar"), datasets.tar_of(members + labels))
    for name, content in [] if form == "tar" else members:
        write(root / "train" / name, content)

    def fingerprint(root):
        if form == "ImageFolder":
            return full_fingerprint(ImageDataModule([ImageFolder(root / "train")] * 2).dataset.train)
        return full_fingerprint(opened(root, val_split="train").train)

    first = fingerprint(root)
    assert fingerprint(shutil.copytree(root, tmp_path / "copy", copy_function=shutil.copy)) == first
    with mock.patch.object(survey, "traits_of", wraps=survey.traits_of) as read:
        assert (fingerprint(root), read.call_count) == (first, 0)
        edit_in_place(root / edited, b"<1>", b"<x>")
        assert fingerprint(root) != first
        assert read.call_count == (600 if form == "tar" else 1)


@pytest.mark.parametrize("name", ["data", "pictures"])
def test_so_does_that_of_a_dataset_whose_items_leave_the_generators_alone(name):
    class Arrays:
        targets = [0, 1] * 150

        def __len__(self):
            return 300

        def __getitem__(self, index):
            return getattr(self, name)[index], self.targets[index] + int(
                0 * random.random() * np.random.rand()
            )

    setattr(items := Arrays(), name, pixels := np.zeros((300, 2, 2), np.uint8))
    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    first = full_fingerprint(ImageDataModule((items, items)).dataset.train)
    assert states == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    pixels[1] = 9
    assert full_fingerprint(ImageDataModule((items, items)).dataset.train) != first


def test_only_the_chosen_classes_are_read(tmp_path):
    with mock.patch.object(survey, "traits_of", wraps=survey.traits_of) as read:
        dataset = opened(datasets.folders(tmp_path), classes=1)
    assert read.call_count == len(dataset.train.labels) + len(dataset.val.labels) == 11


def test_a_stored_run_is_compared_by_the_sample_that_it_has():
    new = [{"fingerprint": {"val": full}, "sampled_fingerprint": {"val": "a"}} for full in "xy"]
    records = [
        {"data": data} for data in (*new, {"fingerprint": {"val": "a"}}, {"fingerprint": {"val": "b"}})
    ]
    align_fingerprints(records)
    assert [run["data"]["fingerprint"]["val"] for run in records] == ["x", "y", "y", "b"]
