"""No byte that a command leaves or prints holds a secret, and a run that had one still goes on."""

import json
import shlex
import subprocess
import sys

import pytest

from tests.commands import interrupted, record, resumed, train, train_command
from vitmask import redaction
from vitmask.cli.main import main

KEY, TOKEN, PASSWORD, OTHER = "k3y-of-the-env", "t0ken-as-typed", "pa55word-in-url", "an0ther-password"
CODE = f"""
import timm, torch
from lightning.pytorch.loggers import CSVLogger

def model(num_classes, token, url, class_token):
    if url.endswith("down"):
        raise ValueError("the server refused " + token)
    assert (token, class_token) == ({TOKEN!r}, "learned") and {PASSWORD!r} in url
    return timm.models.VisionTransformer(28, 7, num_classes=num_classes, embed_dim=16, depth=1, num_heads=2)

def attention(query, key, value, attn_mask=None, password=None):
    assert password == {PASSWORD!r}
    return torch.nn.functional.scaled_dot_product_attention(query, key, value)

class Logger(CSVLogger):
    def __init__(self, save_dir, api_key):
        assert api_key == {KEY!r}
        super().__init__(save_dir, version="")
"""
URL = f"https://me:{PASSWORD}@host/up"


@pytest.fixture
def secretive(tmp_path, monkeypatch):
    """The overrides of a run with secrets. All that it writes lies in the working directory."""
    (code := tmp_path / "mine.py").write_text(CODE)
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("MINE", KEY)
    monkeypatch.setattr(redaction, "_seen", set())
    monkeypatch.setattr(sys, "argv", ["vitmask", f"model.token={TOKEN}"])
    return [
        *(f"model._target_={code}:model", f"model.token={TOKEN}", "model.class_token=learned"),
        *(f"logger.t._target_={code}:Logger", "logger.t.api_key=${oc.env:MINE}", "model.depth=null"),
        *(f"attention={code}:attention", f"attention.password={PASSWORD}", "hydra.output_subdir=.hydra"),
    ]


def leaks(folder, capfd):
    found = {"output": "".join(capfd.readouterr()).encode()}
    for path in set(folder.rglob("*")) - set(folder.glob(".git/**/*")):
        found[path] = bytes(path) + (path.read_bytes() if path.is_file() else b"")
    secrets = (KEY, TOKEN, PASSWORD, OTHER)
    return [(place, secret) for place, data in found.items() for secret in secrets if secret.encode() in data]


def test_a_run_is_resumed_scored_and_exported(secretive, tmp_path, capfd, monkeypatch):
    run = interrupted(tmp_path / "work" / "run", 2, *secretive, f"model.url={URL}")
    config = record(run)["config"]
    assert config["logger"]["t"]["api_key"] == "${oc.env:MINE}"
    assert (config["model"]["url"], config["model"]["class_token"]) == (
        "https://me:REDACTED@host/up",
        "learned",
    )
    assert not leaks(tmp_path / "work", capfd)

    with monkeypatch.context() as patch:
        patch.delenv("MINE")
        assert main(["resume", "run"]) == 1
    error = capfd.readouterr().err
    assert "export MINE and add" in error
    asked = shlex.split(error.partition(" add ")[2].partition(", with")[0])
    given = [part.replace("REDACTED", TOKEN if "token" in part else PASSWORD) for part in asked]
    given = [part for part in given if "api_key" not in part]  # its variable is enough
    assert record(resumed(run, *given))["status"] == "finished"
    assert main(["eval", "run", *given]) == main(["export", "run", "exported"]) == 0
    assert {"hparams.yaml", "overrides.yaml", "vitmask.json"} < {path.name for path in run.parent.rglob("*")}
    assert not leaks(tmp_path / "work", capfd)


@pytest.mark.parametrize(
    "more",
    [
        ["sweep.parallel=1"],
        pytest.param(
            [
                "sweep.parallel=2",
                "logger=wandb",
                "hydra.sweep.subdir=job${hydra.job.num}${hydra.job.override_dirname}",
            ],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_sweep_in_which_a_job_fails(more, secretive, tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("WANDB_GIT_REMOTE_URL", "")
    monkeypatch.delenv("WANDB_GIT_REMOTE_URL")
    for arguments in (["init", "-q"], ["remote", "add", "origin", f"https://me:{OTHER}@host/repo"]):
        subprocess.run(["git", *arguments], check=True)
    if "logger=wandb" in more:  # the overrides would be too long for a name
        more = [*more, "logger.w._target_=lightning.pytorch.loggers.WandbLogger"]
        paths = "model._target_,logger.t._target_,logger.w._target_,attention,logger.t.api_key"
        more += [f"hydra.job.config.override_dirname.exclude_keys=[{paths}]"]
    urls = f"model.url={URL},https://me:{OTHER}@host/down"
    sweep = train(tmp_path / "work" / "sweep", "-m", *secretive, urls, *more, expect=1)
    errors = {record(file.parent).get("error") or "" for file in sweep.glob("**/run.json")}
    assert sorted("the server refused REDACTED" in error for error in errors) == [False, True]
    assert {"multirun.yaml", "report.html"} < {path.name for path in sweep.iterdir()}
    assert not leaks(tmp_path / "work", capfd)


@pytest.mark.slow
def test_a_release_stored_them(secretive, tmp_path, capfd):
    run = interrupted(tmp_path / "old", 2, *secretive, f"model.url={URL}")
    stored = record(run)
    stored["command"] += [f"model.url={URL}"]
    stored["config"]["model"] |= {"token": TOKEN, "url": URL}
    stored["config"]["attention"] |= {"password": PASSWORD}
    (run / "run.json").write_text(json.dumps(stored))
    redaction._seen.clear()
    assert main(["resume", str(run)]) == 0
    assert not leaks(run, capfd)

    (run / "run.json").write_text(
        json.dumps(record(run) | {key: stored[key] for key in ("command", "config")})
    )
    redaction._seen.clear()
    assert main(["compare", str(run), "--out", "report"]) == 0
    assert "me:REDACTED@host" in (tmp_path / "work" / "report" / "report.html").read_text()
    assert not leaks(tmp_path / "work", capfd)


def test_submitit_is_not_given_one_to_store(secretive, tmp_path, capfd):
    assert main(train_command("sweep", "-m", "hydra/launcher=submitit_local", *secretive)) == 1
    assert "write ${oc.env:NAME}" in capfd.readouterr().err
    assert not list((tmp_path / "work").iterdir())


def test_a_sweep_that_is_refused_before_its_first_job_leaves_no_secret(tmp_path):
    (tmp_path / "notes").touch()  # so that the directory stays
    sweep = ["train", "-m", f"model.password={PASSWORD}", "data=sample,none", f"hydra.sweep.dir={tmp_path}"]
    assert main(sweep) == 1
    stored = (tmp_path / "multirun.yaml").read_text()
    assert "REDACTED" in stored
    assert PASSWORD not in stored
