"""The real client, online against a stand-in on loopback."""

import json
import os
import signal

import pytest
import wandb

from tests.commands import (
    Background,
    interrupted,
    record,
    resumed,
    rows,
    train,
    train_command,
    wait_until,
)
from tests.runs.wandb_server import ENTITY, KEY, StandIn
from vitmask.cli.main import main
from vitmask.comparison.publishing import SECTIONS
from vitmask.runs.wandb_access import offline_reason


@pytest.fixture
def server(monkeypatch, tmp_path):
    """Every address that the client knows leads to the stand-in, and the user is logged in to it."""
    server = StandIn()
    monkeypatch.setenv("WANDB_BASE_URL", server.url)
    monkeypatch.setenv("WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL", server.url)
    monkeypatch.setenv("WANDB_X_DISABLE_STATS", "true")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.delenv("WANDB_MODE")
    log_in(f"machine 127.0.0.1:{server.server_port}")
    yield server
    wandb.teardown()
    server.shutdown()
    server.server_close()


def log_in(entry, key=KEY):
    with open(os.environ["NETRC"], "w") as file:
        file.write(f"{entry}\n  login user\n  password {key}\n")
    wandb.teardown()  # it keeps the settings and the login that it has read


def assert_whole(run, directory):
    for key in ("train/loss", "val/top1"):
        sent = [(row["step"], row[key]) for row in run.history if key in row]
        assert sent == [(row["step"], row[key]) for row in rows(directory, key)]
    assert (run.exit_code, run.summary["status"]) == (0, "finished")


def test_the_library_decides_who_is_logged_in(server):
    assert offline_reason() is None
    log_in("default")  # no host's name matches, as none does when W&B changes its own
    assert offline_reason() is None
    log_in("machine another.invalid")
    assert offline_reason() == "you are not logged in"
    log_in("default", key="short")
    assert "your login cannot be used" in offline_reason()


def test_a_resumed_run_is_one_run_under_the_users_names(server, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("WANDB_NAME", "my name")
    monkeypatch.setenv("WANDB_RUN_GROUP", "my group")
    directory = interrupted(tmp_path / "run", 2, "logger=wandb", "logger.entity=team")
    wait_until(lambda: server.runs and server.named("my name").exit_code == 143)
    resumed(directory)
    assert list(server.runs) == [record(directory)["id"]]
    assert_whole(run := server.named("my name"), directory)
    assert run.fields["groupName"] == "my group"
    assert f"W&B: {server.url}/team/vitmask/runs/{record(directory)['id']}" in capfd.readouterr().out


@pytest.mark.slow
def test_a_sweep_uploads_its_runs_and_its_comparison(server, tmp_path, capfd):
    sweep = train(tmp_path / "my sweep", "-m", "attention=sdpa,reference", "logger=wandb")
    assert "W&B did not" not in capfd.readouterr().err
    for name in ("sdpa", "reference"):
        assert_whole(run := server.named(f"{name}-seed0"), sweep / f"{name}-seed0")
        assert json.loads(run.fields["config"])["backend"]["value"] == name
    assert {run.fields["groupName"] for run in server.runs.values()} == {"my sweep"}
    comparison = server.named("comparison")
    assert comparison.summary["numerics/reference"] == "rounding"
    assert (
        comparison.files[comparison.summary["comparison/report"]["path"]]
        == (sweep / "report.html").read_bytes()
    )
    assert b"reference" in comparison.files[comparison.summary["comparison/verdicts"]["path"]]


def test_the_dashboard_is_saved(server, capfd):
    assert main(["dashboard", "--project=mine"]) == 0
    (view,) = server.views
    assert (view["entityName"], view["projectName"]) == (ENTITY, "mine")
    assert all(metric in view["spec"] for metrics in SECTIONS.values() for metric in metrics)
    assert f"Saved: {server.url}/{ENTITY}/mine" in capfd.readouterr().out


@pytest.mark.slow
def test_a_refused_key_sends_the_run_offline_and_says_why(server, tmp_path, capfd):
    log_in("default", key="x" * 40)
    train(tmp_path / "run", "logger=wandb")
    (line,) = (line for line in capfd.readouterr().out.splitlines() if line.startswith("W&B"))
    assert "refused the run" in line
    assert "wandb sync" in line
    assert not server.runs


@pytest.mark.slow
def test_an_outage_in_mid_run_loses_no_row(server, tmp_path):
    server.goes_down_once_a_run_starts = True
    with Background(train_command(run := tmp_path / "run", "logger=wandb", "trainer.max_steps=100")) as job:
        wait_until(lambda: server.turned_away and record(run)["status"] == "finished")
        assert not server.named("sdpa-seed0").lines
        server.is_down = False
        assert job.exit_code() == 0
    assert_whole(server.named("sdpa-seed0"), run)


@pytest.mark.slow
def test_a_stopped_run_does_not_wait_for_an_outage_to_end(server, tmp_path, capfd):
    with Background(train_command(run := tmp_path / "run", "logger=wandb", "trainer.max_steps=99999")) as job:
        wait_until(lambda: any(run.lines for run in list(server.runs.values())))
        server.is_down = True
        job.signal_group(signal.SIGUSR2)
        assert job.exit_code() == 128 + signal.SIGUSR2
    assert "goes on in the background" in capfd.readouterr().out
    server.is_down = False
    wait_until(lambda: server.named("sdpa-seed0").exit_code)
    assert server.named("sdpa-seed0").history[-1]["step"] == rows(run)[-1]["step"] - 1


@pytest.mark.slow
def test_an_outage_that_lasts_ends_with_the_command_to_upload(server, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("vitmask.runs.mirror.PATIENCE", 15)
    server.goes_down_once_a_run_starts = True
    train(tmp_path / "run", "logger=wandb")
    assert f"wandb sync {tmp_path}/run/wandb/run-" in capfd.readouterr().err


def test_a_project_with_its_team_is_refused_before_training(tmp_path, capfd):
    assert not train(tmp_path / "run", "logger=wandb", "logger.project=team/vit", expect=1).exists()
    assert "set logger.entity=team logger.project=vit" in capfd.readouterr().err
