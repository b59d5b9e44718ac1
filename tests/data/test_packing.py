import io
import json
import shutil
import signal

import pytest
import webdataset
from PIL import Image

from tests import datasets
from tests.commands import Background, rows, train, wait_until
from tests.datasets import expected, labelled
from vitmask.cli.main import main
from vitmask.errors import DataError
from vitmask.training import ImageDataModule


def pack(source, target, *options):
    return main(["pack", str(source), str(target), "--shard-size=10", *options])


def streamed(root, split):
    samples = webdataset.WebDataset(sorted(map(str, root.glob(f"{split}*.tar"))), shardshuffle=False)
    return [(sample["jpg"], int(sample["cls"])) for sample in samples]


@pytest.mark.parametrize("form", [datasets.folders, datasets.official, datasets.shards, datasets.parquet])
def test_bytes_and_labels_survive_and_the_pack_trains(form, tmp_path):
    packed = tmp_path / "packed"
    assert pack(form(tmp_path / "source"), packed) == 0
    dataset = ImageDataModule(packed).dataset
    for name, split in dataset.splits().items():
        assert sorted(streamed(packed, name)) == labelled(split) == expected(name)
    names = {datasets.shards: ["0", "1", "2"], datasets.parquet: datasets.DESCRIPTIONS}
    assert dataset.classes == names.get(form, datasets.WNIDS)
    if form is datasets.parquet:
        assert rows(train(tmp_path / "run", *datasets.on(packed)), "val/count")[0]["val/count"] == 5


def test_every_labelled_split_is_packed_under_its_own_name(tmp_path, capfd):
    source = datasets.folders(tmp_path / "source")
    for copy in ("test", "holdout"):
        shutil.copytree(source / "val", source / copy)
    datasets.write(source / "unlabelled" / "a.jpg", b"a")
    assert pack(source, tmp_path / "all") == 0
    assert "Left out unlabelled: 1 images" in capfd.readouterr().out
    for name in ("test", "holdout"):
        assert labelled(datasets.opened(tmp_path / "all", val_split=name).val) == expected("val")

    shutil.rmtree(source / "val")
    assert pack(source, tmp_path / "no val") == pack(source / "train", tmp_path / "no splits") == 0
    assert datasets.opened(tmp_path / "no val").is_unnamed_test
    assert [len(split.labels) for split in datasets.opened(tmp_path / "no splits").splits().values()] == [
        21,
        3,
    ]


def test_parquet_classes_of_one_name_stay_apart(tmp_path):
    assert pack(datasets.parquet(tmp_path / "source", ["crane", "b", "crane"]), tmp_path / "packed") == 0
    dataset = ImageDataModule(tmp_path / "packed").dataset
    assert (dataset.classes, labelled(dataset.val)) == (["crane (0)", "b", "crane (2)"], expected("val"))


def test_parquet_files_that_are_incomplete_or_disagree_are_refused(tmp_path, capfd):
    folder, name = datasets.parquet(tmp_path / "source") / "data", "train-00000-of-00001.parquet"
    (folder / name).rename(part := folder / "train-00000-of-00294.parquet")
    assert pack(tmp_path / "source", tmp_path / "packed") == 1
    assert "lacks train-00001-of-00294.parquet" in capfd.readouterr().err
    part.unlink()
    (datasets.parquet(tmp_path / "other", datasets.DESCRIPTIONS[::-1]) / "data" / name).rename(folder / name)
    assert pack(tmp_path / "source", tmp_path / "packed") == 1
    assert "list different classes" in capfd.readouterr().err
    assert not (tmp_path / "packed").exists()


def test_a_shard_of_the_right_size_with_other_images_is_refused(tmp_path):
    pack(datasets.folders(tmp_path / "source"), packed := tmp_path / "packed")
    ImageDataModule(packed)
    (shard := packed / "train-0001.tar").write_bytes(shard.read_bytes().replace(b"JFIF", b"JFIX", 1))
    with pytest.raises(DataError, match=r"train-0001.tar has changed since it was packed"):
        ImageDataModule(packed)
    shard.write_bytes((packed / "train-0000.tar").read_bytes())
    with pytest.raises(DataError, match=r"train-0001.tar are not the 10 that were packed"):
        ImageDataModule(packed)


def test_short_side_shrinks_only_what_is_larger(tmp_path, capfd):
    source = datasets.folders(tmp_path / "source")
    datasets.write(source / "train" / datasets.WNIDS[0] / "bad.v2.jpg", b"not an image")
    assert pack(source, tmp_path / "packed", "--short-side=25") == 0
    assert "bad.v2.jpg" in capfd.readouterr().err
    originals = {content for content, _ in expected("train")}
    contents = [
        content for content, _ in streamed(tmp_path / "packed", "train") if content != b"not an image"
    ]
    sides = {(min(Image.open(io.BytesIO(content)).size), content in originals) for content in contents}
    assert len(contents) == 24
    assert sides == {(25, False), (20, True), (21, True)}


def test_a_killed_worker_is_named(tmp_path, monkeypatch, capfd):
    source = datasets.folders(tmp_path / "source")
    monkeypatch.setattr("vitmask.data.packing.contents_of", lambda _: signal.raise_signal(signal.SIGKILL))
    assert main(["pack", str(source), str(tmp_path / "packed"), "--shard-size=2", "--workers=2"]) == 1
    assert "fewer --workers" in capfd.readouterr().err


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGINT])
def test_an_interrupted_pack_is_refused_and_can_be_repeated(signum, tmp_path, capfd):
    source, packed = datasets.folders(tmp_path / "source"), tmp_path / "packed"
    content = datasets.encoded(datasets.picture(0, (1500, 1500)))
    for number in range(40):
        datasets.write(source / "train" / datasets.WNIDS[0] / f"{number}.jpg", content)
    with Background(
        ["pack", str(source), str(packed), "--shard-size=2", "--short-side=999", "--workers=1"]
    ) as job:
        wait_until(lambda: any(packed.glob("*.tar")))
        job.signal_group(signal.SIGSTOP)
        assert pack(source, packed) == 1
        assert "Another `vitmask pack` is writing" in capfd.readouterr().err
        job.signal_group(signum)
        job.signal_group(signal.SIGCONT)
        assert job.exit_code() != 0
    with pytest.raises(DataError, match="incomplete"):
        ImageDataModule(packed)
    assert pack(source, packed) == 0
    assert len(streamed(packed, "train")) == len(ImageDataModule(packed).dataset.train.labels) == 64


def test_a_pack_with_a_missing_shard_or_another_manifest_is_refused(tmp_path):
    pack(datasets.folders(tmp_path / "source"), packed := tmp_path / "packed")
    (packed / "train-0002.tar").unlink()
    with pytest.raises(DataError, match=r"train-0002.tar is missing"):
        ImageDataModule(packed)
    manifest = packed / "vitmask-pack.json"
    for content, message in (({"format": 2}, "Upgrade"), ({"format": 1}, "damaged"), ([], "damaged")):
        manifest.write_text(json.dumps(content))
        with pytest.raises(DataError, match=message):
            ImageDataModule(packed)


def test_other_files_are_never_overwritten(tmp_path, capfd):
    datasets.write(tmp_path / "mine" / "train-0000.tar", b"precious")
    assert pack(datasets.folders(tmp_path / "source"), tmp_path / "mine") == 1
    assert "not empty" in capfd.readouterr().err
    assert (tmp_path / "mine" / "train-0000.tar").read_bytes() == b"precious"
