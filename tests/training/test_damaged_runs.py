"""A run whose files have been damaged goes on rightly, or is refused with nothing lost."""

import errno
import os
import shutil
import zipfile

import pytest

from tests.commands import assert_same_run, interrupted, moved, record, resumed, rows, train, train_command
from vitmask.cli.main import main
from vitmask.runs.directory import RunDirectory

SETTINGS = ["trainer.max_steps=8", "trainer.val_check_interval=3", "checkpoint.keep_last=2", "model.depth=1"]


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """After step 5, with best.ckpt from step 3, and the checkpoints of steps 3 and 5."""
    return interrupted(tmp_path_factory.mktemp("stopped"), 5, *SETTINGS)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"), *SETTINGS)


@pytest.fixture
def run(stopped, tmp_path):
    return moved(stopped, tmp_path / "run")


def zero_part_of_a_tensor(file):
    with zipfile.ZipFile(file) as archive:
        largest = max(
            (item for item in archive.infolist() if "/data/" in item.filename),
            key=lambda item: item.file_size,
        )
    with file.open("rb+") as content:
        content.seek(largest.header_offset + 1024)
        content.write(bytes(4096))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_damaged_line_is_named_and_the_run_goes_on_without_it(run, capfd):
    lines = (log := run / "metrics.jsonl").read_text().splitlines(keepends=True)
    log.write_text("".join([lines[0], '{"step": 2, "tra\n', *lines[2:]]))
    before = contents(run)
    assert main(["resume", str(run)]) == 1
    assert f"Line 2 of {log} is damaged" in capfd.readouterr().err
    assert contents(run) == before

    log.write_text("".join([lines[0], *lines[2:]]))
    assert [row["step"] for row in rows(resumed(run), "train/loss")] == [1, 3, 4, 5, 6, 7, 8]
    assert "lacks step 2," in capfd.readouterr().err


@pytest.mark.parametrize(
    ("damage", "files", "used"),
    [
        (zero_part_of_a_tensor, ["last", "step-00000005", "step-00000003"], "best.ckpt"),
        pytest.param(
            lambda file: os.truncate(file, 1000), ["last"], "step-00000005.ckpt", marks=pytest.mark.slow
        ),
        pytest.param(os.remove, ["last"], "step-00000005.ckpt", marks=pytest.mark.slow),
    ],
)
def test_the_latest_whole_checkpoint_stands_in(damage, files, used, run, unbroken, capfd):
    for name in files:
        damage(run / "checkpoints" / f"{name}.ckpt")
    assert_same_run(resumed(run), unbroken)
    assert f"goes on from {used}" in capfd.readouterr().err
    assert record(run)["best"] == record(unbroken)["best"]


def test_with_no_whole_checkpoint_every_command_refuses(run, tmp_path, capfd):
    for file in (run / "checkpoints").iterdir():
        zero_part_of_a_tensor(file)
    before, elsewhere = contents(run), f"hydra.run.dir={tmp_path / 'new'}"
    for command in (
        ["resume", str(run)],
        ["export", str(run), str(tmp_path / "exported")],
        ["eval", f"model.weights={run}", elsewhere],
        ["train", f"from_run={run}", "callbacks=none", elsewhere],
    ):
        assert main(command) == 1
        assert "last.ckpt is damaged" in capfd.readouterr().err
    assert contents(run) == before


def test_purged_checkpoints_do_not_cost_the_logs(run, capfd):
    shutil.rmtree(run / "checkpoints")
    before = contents(run)
    assert main(["resume", str(run)]) == 1
    assert "starting again would erase" in capfd.readouterr().err
    assert contents(run) == before


def test_a_passing_read_error_is_not_taken_for_damage(run, monkeypatch, capfd):
    def stale(*args, **kwargs):
        raise OSError(errno.ESTALE, "Stale file handle")

    before = contents(run)
    monkeypatch.setattr("torch.load", stale)
    assert main(["resume", str(run)]) == 1
    assert "last.ckpt cannot be read now" in capfd.readouterr().err
    assert contents(run) == before


def test_a_watched_loop_is_not_taken_for_a_run_with_a_checkpoint(tmp_path, capfd):
    RunDirectory(tmp_path).write({"status": "finished", "kind": "watch", "config": {"seed": 0}})
    for command in (
        ["resume", str(tmp_path)],
        ["export", str(tmp_path), str(tmp_path / "exported")],
        ["train", f"from_run={tmp_path}"],
        train_command(tmp_path),
    ):
        assert main(command) == 1
        assert "what `watch` recorded" in capfd.readouterr().err
