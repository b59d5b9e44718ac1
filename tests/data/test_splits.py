"""Which images are trained on, which are scored, and what may be chosen on those."""

import json
import shutil

import pytest

from tests import datasets
from tests.commands import record, train
from tests.datasets import WNIDS, expected, labelled, opened, write
from vitmask.cli.main import main
from vitmask.errors import DataError
from vitmask.runs.upgrade import upgrade


def tree(root, *folders):
    for folder in folders:
        for number in range(3):
            write(root / folder / f"{number}.jpg", f"{folder}{number}".encode())
    return root


def counts(dataset):
    return [len(split.labels) for split in dataset.splits().values()]


@pytest.mark.parametrize(
    ("folders", "classes", "images"),
    [
        ("cat dog", "cat dog", [4, 2]),
        ("archive/pets/cat archive/pets/dog", "cat dog", [4, 2]),
        ("bus train bullet_train", "bullet_train bus train", [6, 3]),
        ("train/cat train/dog", "cat dog", [4, 2]),
        ("train/cat train/dog test", "cat dog", [4, 2]),
        ("train/cat train/dog test/unknown", "cat dog", [4, 2]),
        ("train/data/cat train/data/dog val/data/dog", "cat dog", [6, 3]),
        ("x/Training/cat/a x/Training/dog x/Testing/cat/b", "cat dog", [6, 3]),
    ],
)
def test_trees_as_people_have_them(folders, classes, images, tmp_path):
    dataset = opened(tree(tmp_path, *folders.split()))
    assert (dataset.classes, counts(dataset)) == (classes.split(), images)


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ("train/cat val/cat", "of one class, cat"),
        ("seg_train/cat seg_train/dog seg_test/cat", "look like splits"),
        ("cat/train cat/val dog/train dog/val", "look like splits"),
        ("train_images test_images", "look like splits"),
        ("train test", "in no class folder"),
    ],
)
def test_trees_whose_folders_are_no_classes_are_refused(folders, message, tmp_path):
    with pytest.raises(DataError, match=message):
        opened(tree(tmp_path, *folders.split()))


def test_the_runs_own_folder_does_not_become_a_class(tmp_path, capfd):
    root = datasets.folders(tmp_path) / "train"
    train(root / "outputs" / "run", *datasets.on(root), expect=1)
    assert "would count as a class" in capfd.readouterr().err


def test_numbers_in_a_list_of_classes_are_names_where_classes_have_such_names(tmp_path):
    tree(tmp_path, *(f"{split}/{n:03d}" for split in ("train", "val") for n in range(1, 11)))
    assert opened(tmp_path, classes=[1, 2]).classes == ["001", "002"]
    assert opened(tmp_path, classes=[1, 2], legacy_reading=True).classes == ["002", "003"]
    for classes, message in (([0, 1], "0 in data.classes is not one"), ([1, 8], "may be 008 or 010")):
        with pytest.raises(DataError, match=message):
            opened(tmp_path, classes=classes)


def test_copies_of_validation_images_are_not_trained_on(tmp_path):
    root = datasets.folders(tmp_path)
    for number, (content, label) in enumerate(expected("val")[:3]):
        write(root / "train" / WNIDS[label] / f"copy{number}.jpg", content)
    dataset = opened(root)
    assert not any("copy" in dataset.train.name(index) for index in range(24))
    assert (counts(dataset), labelled(dataset.val)) == ([24, 5], expected("val"))
    assert "3 of 5 validation images have copies" in opened(root, need_train=False).score_note()
    for as_published in ({"name": "imagenet"}, {"legacy_reading": True}):
        dataset = opened(root, **as_published)
        assert (counts(dataset), dataset.copies) == ([27, 5], 3)
    assert "27 of 27 validation images are copies of training" in opened(root, val_split="train").score_note()


def test_nothing_is_chosen_on_the_test_split_unless_it_is_named(tmp_path, capfd):
    (datasets.folders(root := tmp_path / "data") / "val").rename(root / "test")
    run = train(tmp_path / "run", *datasets.on(root))
    assert "on 5 validation images (the test split)" in capfd.readouterr().out
    assert [file.name for file in (run / "checkpoints").iterdir()] == ["last.ckpt"]
    for chooser in ("callbacks=early_stopping", "checkpoint.monitor=val/loss"):
        train(tmp_path / "refused", *datasets.on(root), chooser, expect=1)
        assert "would choose on the test images" in capfd.readouterr().err
    named = train(tmp_path / "named", *datasets.on(root), "callbacks=early_stopping", "data.val_split=test")
    assert (named / "checkpoints" / "best.ckpt").exists()

    stored = record(run) | {"format": 1}
    del stored["data"]["unnamed_test"]
    upgraded, _ = upgrade(json.loads(json.dumps(stored)))
    assert upgraded["data"]["unnamed_test"] is upgraded["config"]["data"]["legacy_reading"] is True


@pytest.mark.parametrize("folder", ["tree", "tree/train"])
def test_eval_scores_only_what_the_weights_held_out_of_a_tree(folder, tmp_path, capfd):
    (tmp_path / folder).parent.mkdir(exist_ok=True)
    shutil.move(datasets.folders(tmp_path / "data") / "train", tmp_path / folder)
    root, export = tmp_path / "tree", tmp_path / "export"
    run = train(tmp_path / "run", *datasets.on(root), "data.subset_seed=3")
    assert main(["export", str(run), str(export)]) == 0
    assert str(root) not in (export / "vitmask.json").read_text()

    def score(*overrides):
        shutil.rmtree(scored := tmp_path / "scored", ignore_errors=True)
        return main(
            ["eval", str(export), "data=folder", f"data.root={root}", f"hydra.run.dir={scored}", *overrides]
        )

    assert score() == 0
    assert record(tmp_path / "scored")["result"] == pytest.approx(record(run)["result"])
    assert record(run)["result"]["val/count"] == 3
    assert counts(opened(root, need_train=False)) == [24 if folder == "tree" else 3]
    assert score("data.val_fraction=0.5") == 1
    assert "set data.val_fraction=0.1 data.subset_seed=3" in capfd.readouterr().err
    write(tmp_path / folder / WNIDS[0] / "new.jpg", b"new")
    assert score("data.val_fraction=0.1", "data.subset_seed=3") == 1
    assert "has changed since these weights were trained" in capfd.readouterr().err
