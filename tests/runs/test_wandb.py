"""The real client, offline or against a loopback port that nobody serves."""

import json
import os
import signal
import socket
import struct

import pytest
from wandb.proto import wandb_internal_pb2

from tests.commands import Background, record, rows, train, train_command
from vitmask.cli.main import main
from vitmask.comparison.publishing import build_workspace

_BLOCK, _HEADER = 32768, 7


def records_in(file):
    """A .wandb file is a LevelDB log of protocol buffers."""
    content, position, pending = file.read_bytes(), _HEADER, b""
    while position + _HEADER <= len(content):
        if (left := -position % _BLOCK) < _HEADER:
            position += left
        _, size, kind = struct.unpack_from("<IHB", content, position)
        pending += content[position + _HEADER : position + _HEADER + size]
        position += _HEADER + size
        if kind in (1, 4):  # a whole record, or the last piece of one
            yield wandb_internal_pb2.Record.FromString(pending)
            pending = b""


def offline_run(directory):
    """Its identity, its history and its exit code."""
    (file,) = directory.glob("wandb/offline-run-*/*.wandb")
    found = list(records_in(file))
    history = [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in entry.history.item}
        for entry in found
        if entry.HasField("history")
    ]
    (exit_code,) = (entry.exit.exit_code for entry in found if entry.HasField("exit"))
    return next(entry.run for entry in found if entry.HasField("run")), history, exit_code


def curve(found, key):
    return [(row["step"], row[key]) for row in found if key in row]


@pytest.fixture
def logged_out(monkeypatch, tmp_path):
    """With a server address at which nobody listens, so that no mistake can reach the real one."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        for name in ("WANDB_BASE_URL", "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{probe.getsockname()[1]}")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.delenv("WANDB_MODE")


def test_a_sweep_overlays_its_backends_and_fills_every_panel(tmp_path):
    sweep = train(tmp_path / "my sweep", "-m", "attention=sdpa,reference", "logger=wandb")
    panels = [
        metric
        for section in build_workspace("", "vitmask").sections
        for panel in section.panels
        for metric in panel.y
    ]
    ids = set()
    for name in ("sdpa", "reference"):
        run, history, exit_code = offline_run(directory := sweep / f"{name}-seed0")
        assert (run.display_name, run.run_group, run.project, exit_code) == (
            f"{name}-seed0",
            "my sweep",
            "vitmask",
            0,
        )
        assert {item.key: item.value_json for item in run.config.update}["backend"] == f'"{name}"'
        for key in ("train/loss", "train/lr", "train/grad_norm", "val/top1"):
            assert curve(history, key) == curve(rows(directory), key)
        assert all(curve(history, metric) for metric in panels)
        ids.add(run.run_id)
    assert len(ids) == 2

    run, (logged,), _ = offline_run(sweep)
    assert (run.run_group, run.job_type) == ("my sweep", "comparison")
    assert {"table-file", "html-file", "image-file"} <= {
        value for key, value in logged.items() if key.endswith("_type")
    }


@pytest.mark.slow
def test_a_resumed_run_is_one_curve(tmp_path):
    overrides = ["logger=wandb", "trainer.max_steps=40"]
    with Background(train_command(tmp_path, *overrides)) as job:
        job.wait_for_step(tmp_path, 3)
        job.signal_group(signal.SIGTERM)
        job.exit_code()
    first, _, exit_code = offline_run(tmp_path)
    assert exit_code == 143
    second, history, exit_code = offline_run(train(tmp_path, *overrides))
    assert (second.run_id, exit_code) == (first.run_id, 0)
    assert curve(history, "train/loss") == curve(rows(tmp_path), "train/loss")
    assert [row["_step"] for row in history] == list(range(41))


def test_without_a_login_it_says_so_once_and_a_crash_shows_as_one(tmp_path, logged_out, capfd):
    run = train(
        tmp_path / "run",
        "logger=wandb",
        "attention=reference",
        "input=native",
        "input.mask_queries=true",
        expect=1,
    )
    (line,) = (line for line in capfd.readouterr().out.splitlines() if "W&B" in line)
    assert "offline, because you are not logged in" in line
    assert offline_run(run)[2] == 1


@pytest.mark.slow
def test_an_outage_costs_nothing_but_the_upload(tmp_path, logged_out, capfd):
    (tmp_path / "netrc").write_text(
        f"machine {os.environ['WANDB_BASE_URL'][7:]}\n login user\n password {'0' * 40}\n"
    )
    run = train(tmp_path / "run", "logger=wandb")
    assert "offline, because it did not answer" in capfd.readouterr().out
    assert curve(offline_run(run)[1], "train/loss") == curve(rows(run), "train/loss")


def test_training_outlives_the_mirror(tmp_path, capfd):
    with Background(train_command(tmp_path, "logger=wandb", "trainer.max_steps=40")) as job:
        job.wait_for_step(tmp_path, 1)
        for process in job.family:
            process.kill()
        assert job.exit_code() == 0
    assert record(tmp_path)["status"] == "finished"
    assert "The run directory is complete" in capfd.readouterr().err


def test_the_dashboard_can_be_listed_without_a_server(capfd):
    assert main(["dashboard", "--dry-run", "--project=mine"]) == 0
    assert "probe/budget_used" in capfd.readouterr().out
    assert (
        build_workspace("me", "mine")
        ._to_model()
        .spec.section.run_sets[0]
        .grouping[0]
        .name.startswith("backend")
    )
