import json
import os
import re
import shutil
import unicodedata
from contextlib import nullcontext
from pathlib import Path

import pytest

from tests import datasets
from tests.commands import record, rows, train
from tests.datasets import WNIDS, expected, labelled, opened, write
from vitmask.data.webdataset import require_whole_series
from vitmask.errors import DataError
from vitmask.training import ImageDataModule


@pytest.mark.parametrize("form", datasets.IN_PLACE)
def test_every_form_gives_the_same_labels(form, tmp_path):
    root = form(tmp_path / "data")
    dataset = opened(root)
    assert labelled(dataset.train) == expected("train")
    for_eval = opened(root, need_train=False)
    assert labelled(dataset.val) == labelled(for_eval.val) == expected("val")
    assert for_eval.classes == dataset.classes


def test_fingerprints_are_those_that_stored_runs_hold(tmp_path):
    for name in ("train/a/1.jpg", "train/a/deep/2.png", "val/b/3.jpg"):
        write(tmp_path / name, name.encode())
    write(tmp_path / "train" / "b.tar", datasets.tar_of([("4.jpg", b"in a tar")]))
    write(tmp_path / "train" / f"{WNIDS[0]}.tar", datasets.tar_of([]))
    subset = ImageDataModule(classes=3, train_fraction=0.1).dataset
    stored = opened(tmp_path, legacy_reading=True)
    found = [dataset.train.fingerprint() for dataset in (stored, ImageDataModule().dataset, subset)]
    assert found == ["da97cb8908d9fe25", "d04919469196668f", "283a28a279d24804"]


@pytest.mark.parametrize("form", [datasets.official, datasets.tiny_imagenet])
def test_data_trains_in_place(form, tmp_path, capfd):
    root = form(tmp_path / "data")
    before = sorted(root.rglob("*"))
    run = train(tmp_path / "run", *datasets.on(root))
    assert "3 classes, 24 training and 5 validation images" in capfd.readouterr().out
    assert rows(run, "val/count")[0]["val/count"] == 5
    assert record(run)["data"]["layout"] == opened(root).layout
    assert sorted(root.rglob("*")) == before


@pytest.mark.parametrize("inner", ["ILSVRC", "ILSVRC/Data/CLS-LOC"])
def test_the_root_may_be_inside_a_kaggle_tree(inner, tmp_path):
    assert labelled(opened(datasets.kaggle(tmp_path) / inner).val) == expected("val")


def save_solution(root, line, start):
    text = start + "".join(line.format(*row) for row in datasets.solution_rows())
    (datasets.kaggle(root) / "LOC_val_solution.csv").write_bytes(text.encode())
    return root


@pytest.mark.parametrize(
    ("line", "start"),
    [
        ("{},{}\r\n", "\ufeff"),
        ('"{}","{}"\n\n', "\n"),
        ("{};{};;\r\n;;;\r\n", ""),
        (' {}, "{}"\r', ""),
        ("{1}\t{0}\n", ""),
        ("{};{}\n", "sep=;\nLabels; as exported\n"),
    ],
)
def test_label_files_as_people_save_them(line, start, tmp_path):
    assert labelled(opened(save_solution(tmp_path, line, start)).val) == expected("val")


def test_odd_names_links_and_system_files(tmp_path):
    root = datasets.folders(tmp_path / "mes données, v2 (new)", ["a b", "café", "z"])
    (root / "val").rename(root / "validation")
    (root / "train" / "café").rename(tmp_path / "elsewhere")
    (root / "train" / unicodedata.normalize("NFD", "café")).symlink_to(tmp_path / "elsewhere")
    (root / "train" / "z" / "loop").symlink_to(root / "train" / "z")
    image = next((root / "train" / "a b").iterdir())
    image.rename(image.with_name(os.fsdecode(b"caf\xe9.JpG")))
    for junk in (".DS_Store", "z/._a.JPEG", "z/Thumbs.db", "__MACOSX/z/a.JPEG", ".ipynb_checkpoints/a.png"):
        write(root / "train" / junk, b"junk")
    dataset = opened(root)
    assert dataset.classes == ["a b", "café", "z"]
    assert labelled(dataset.train) == expected("train")
    assert record(train(tmp_path / "l'été, 2", *datasets.on(root)))["config"]["data"]["root"] == str(root)


def _cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


def _zero(path, start):
    content = path.read_bytes()
    path.write_bytes(content[:start] + bytes(4096) + content[start + 4096 :])


def _list_four_shards(root):
    names = [f"imagenet1k-train-{number:04d}.tar" for number in range(4)]
    (root / "_info.json").write_text(json.dumps({"splits": {"train": {"filenames": names}}}))


@pytest.mark.parametrize(
    ("form", "damage", "message"),
    [
        (
            datasets.kaggle,
            lambda root: (root / "LOC_val_solution.csv").unlink(),
            "LOC_val_solution.csv.*devkit",
        ),
        (
            datasets.kaggle,
            lambda root: _cut(root / "LOC_val_solution.csv", 68),
            "no label for ILSVRC2012_val_",
        ),
        (datasets.official, lambda root: _cut(root / "ILSVRC2012_devkit_t12.tar.gz", 99), "devkit again"),
        (datasets.official, lambda root: _cut(root / "ILSVRC2012_img_train.tar", 25000), "not a whole"),
        (datasets.shards, lambda root: _cut(root / "imagenet1k-train-0001.tar", 2048), "not a whole"),
        (datasets.folders, lambda root: write(root / "val/other/a.jpg", b""), "training split lacks: other"),
        (datasets.folders, lambda root: write(root / "train/a.jpg", b""), "no class folder"),
        (
            datasets.folders,
            lambda root: [p.unlink() for p in root.glob("val/*/*")],
            "validation split is empty",
        ),
        (datasets.folders, lambda root: shutil.rmtree(root / "train"), "no train split.*holds val"),
        (datasets.folders, lambda root: [p.unlink() for p in root.glob("train/*7/*")], "lacks: n03888257"),
        (datasets.folders, lambda root: write(root / "val" / WNIDS[0] / "a.HEIC", b"x"), "such as .*a.HEIC"),
        (datasets.folders, lambda root: (root / "val" / WNIDS[1]).symlink_to("gone"), "broken links"),
        (datasets.kaggle, lambda root: next(root.rglob("*_00000004.*")).unlink(), "1 image.s. that are not"),
        (datasets.shards, lambda root: _zero(root / "imagenet1k-train-0001.tar", 8192), "not a whole"),
        (datasets.shards, lambda root: (root / "imagenet1k-train-0001.tar").unlink(), "lacks .*train-0001"),
        (datasets.shards, _list_four_shards, "lacks imagenet1k-train-0003.tar"),
        (datasets.tiny_imagenet, lambda root: (root / "val/val_annotations.txt").unlink(), "or val_annot"),
        (datasets.parquet, lambda root: None, "vitmask pack"),
    ],
)
def test_what_would_mislabel_is_refused(form, damage, message, tmp_path):
    damage(form(tmp_path))
    with pytest.raises(DataError, match=message):
        opened(tmp_path)


def test_the_index_is_reused_until_a_folder_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("VITMASK_CACHE", str(tmp_path / "cache"))
    first = opened(datasets.folders(tmp_path / "a")).train.fingerprint()
    written = {file: file.stat().st_ino for file in (tmp_path / "cache").glob("*.index")}
    assert opened(tmp_path / "a").train.fingerprint() == first
    assert [file.stat().st_ino == inode for file, inode in written.items()] == [True, True]
    assert opened(datasets.folders(tmp_path / "b")).train.fingerprint() == first

    write(tmp_path / "a" / "train" / WNIDS[1] / "new.jpg", b"")
    assert len(opened(tmp_path / "a").train.labels) == 25
    assert opened(tmp_path / "a").train.fingerprint() != first


def test_the_index_notices_a_link_or_an_empty_file_that_is_mended(tmp_path):
    folder = datasets.folders(tmp_path / "data") / "train" / WNIDS[0]
    (folder / "more").symlink_to(tmp_path / "elsewhere")
    (folder / "photo").touch()
    assert len(opened(tmp_path / "data").train.labels) == 24
    write(tmp_path / "elsewhere" / "a.jpg", b"a")
    assert len(opened(tmp_path / "data").train.labels) == 25
    write(folder / "photo", datasets.encoded(datasets.picture(0)))
    assert len(opened(tmp_path / "data").train.labels) == 26


def test_a_damaged_or_unwritable_cache_costs_only_time(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("VITMASK_CACHE", str(tmp_path / "cache"))
    opened(root := datasets.folders(tmp_path / "data"))
    for file in (tmp_path / "cache").glob("*.[is]*"):
        _cut(file, -20)
    assert labelled(opened(root).train) == expected("train")
    monkeypatch.setenv("VITMASK_CACHE", str(file / "not a folder"))
    assert labelled(opened(root).train) == expected("train")
    assert "VITMASK_CACHE" in capfd.readouterr().err


def test_files_count_by_their_content_and_the_others_are_named(tmp_path, capfd):
    folder, image = datasets.tiny_imagenet(tmp_path) / "train" / WNIDS[0], datasets.picture(0)
    opened(tmp_path)
    assert capfd.readouterr().err == ""
    for name, format in {"photo": "JPEG", "x.avif": "AVIF", "scan.2024": "PNG"}.items():
        write(folder / name, datasets.encoded(image, format))
    write(folder / "x.heic", b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    write(folder / "notes.txt", b"")
    os.mkfifo(folder / "pipe")
    for _ in ("scanned", "from the cache"):
        split = opened(tmp_path).train
        assert len([split.pixels(index) for index in range(len(split.labels))]) == 27
        assert re.search(r"Passed over 3 file.*x.heic, .*notes.txt, .*pipe", capfd.readouterr().err)


def test_samples_in_shards_count_by_their_content_too(tmp_path, capfd):
    members = [("a.img", datasets.encoded(datasets.picture(0))), ("a.cls", b"1")]
    members += [("b.heic", b"\0\0\0\x18ftypheic"), ("b.cls", b"1")]
    write(datasets.shards(tmp_path) / "imagenet1k-train-0003.tar", datasets.tar_of(members))
    assert len(opened(tmp_path).train.labels) == 25
    assert re.search(r"Passed over 1 file.*0003.tar/b.heic", capfd.readouterr().err)


@pytest.mark.parametrize(
    ("names", "missing"),
    [
        ("t-0000.tar t-0001.tar u-0000.tar", None),
        ("t-1.tar t-2.tar", "t-0.tar"),
        ("t-2019.tar t-2021.tar", None),
        ("t-1-of-2.parquet t-2-of-2.parquet", None),
        ("t-0.tar t-2.tar", "t-1.tar"),
        ("t-0003.tar", "t-0000.tar, t-0001.tar, t-0002.tar"),
        ("a/0000.parquet a/0002.parquet b/0001.parquet", "0001.parquet"),
        ("t-00000-of-00294.parquet", "t-00001-of-00294.parquet.* and 290 more"),
        ("t-00000-of-00002-5f3a.parquet", "t-00001-of-00002.parquet"),
    ],
)
def test_a_series_of_files_must_be_whole(names, missing):
    with pytest.raises(DataError, match=f"lacks {missing}") if missing else nullcontext():
        require_whole_series(map(Path, names.split()))
