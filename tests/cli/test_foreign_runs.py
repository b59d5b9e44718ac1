"""A run from elsewhere runs no code until the user says so."""

import io
import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch

from tests.commands import checkpoint, interrupted, record, resumed, train_command
from vitmask.cli.main import main


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    return interrupted(tmp_path_factory.mktemp("theirs"), 2, "logger=csv")


@pytest.fixture
def run(theirs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(theirs, tmp_path / "down loaded")


def advice(capfd):
    return shlex.split(capfd.readouterr().err.partition("If you trust it, add")[2])


def test_no_command_runs_what_its_record_names(run, tmp_path, capfd):
    (tmp_path / "trap.py").write_text("open('sprung', 'w')")
    honest, trap = record(run), {"_target_": f"{tmp_path}/trap.py:trap"}
    config, csv = honest["config"], honest["config"]["logger"]["csv"]
    commands = [
        ["resume", str(run)],
        ["train", f"from_run={run}", "trainer.max_steps=5"],
        *([name, str(run)] for name in ("eval", "maps")),
        ["predict", str(run), str(run / "run.json")],
    ]
    for change, asking in (
        ({"model": config["model"] | trap}, commands),
        ({"attention": {"name": "custom", "fn": trap["_target_"]}}, commands[:1]),
        ({"callbacks": {"x": trap}}, commands[:1]),
        ({"logger": config["logger"] | {"csv": csv | {"a": {"b": trap}, "a.b": csv}}}, commands[:1]),
    ):
        claims = {"directory": f"/proc/self/cwd/{run.name}", "config": config | change}
        (run / "run.json").write_text(json.dumps(honest | claims))
        for command in asking:
            assert main(command) == 1
            assert any(part.endswith(trap["_target_"]) for part in advice(capfd))

    # Neither Hydra's own keys nor the environment are the record's to use.
    handlers = {"version": 1, "root": {"handlers": ["x"]}, "handlers": {"x": {"()": "trap.trap"}}}
    config |= {"hydra": {"job_logging": handlers}, "callbacks": {}}
    config["logger"]["project"] = "${oc.env:PATH}"
    (run / "run.json").write_text(json.dumps(honest))
    assert main(commands[0]) == 1
    assert "logger.project must be given again" in capfd.readouterr().err
    assert main([*commands[1], "logger.project=null"]) == 0
    assert not (tmp_path / "sprung").exists()


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def test_a_pickle_is_opened_only_on_trust_and_then_the_run_is_ones_own(run, tmp_path, capfd):
    torch.save({"callbacks": {}, "trap": Trap()}, pickled := io.BytesIO())
    state = torch.frombuffer(pickled.getbuffer(), dtype=torch.uint8)
    torch.save(checkpoint(run) | {"callbacks": state}, run / "checkpoints" / "last.ckpt")
    stored = record(run)
    stored["config"]["checkpoint"]["trust_pickles"] = True
    (run / "run.json").write_text(json.dumps(stored))

    assert main(["resume", str(run)]) == 1
    named = advice(capfd)
    for command in (["resume", str(run), *named], train_command(run, "logger=csv", *named)):
        assert main(command) == 1
        assert advice(capfd) == ["checkpoint.trust_pickles=true"]
    assert not (tmp_path / "sprung").exists()
    resumed(run, *named, "checkpoint.trust_pickles=true")
    assert (tmp_path / "sprung").exists()

    (tmp_path / "link").symlink_to(tmp_path)
    resumed(tmp_path / "link" / run.name)
