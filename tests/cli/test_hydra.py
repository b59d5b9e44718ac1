"""Hydra's and W&B's own habits: config folders, sweepers and agents."""

import html
import re
import shlex

import pytest
import yaml

from tests.commands import ROOT, assert_same_run, record, resumed, rows, train
from vitmask.cli.main import main

EXPERIMENT = """\
# @package _global_
defaults:
  - override /callbacks: counter
optim:
  warmup_steps: 2
"""
EXTENSIONS = ROOT / "tests" / "training" / "extensions.py"
FILES = {
    "experiment/mine.yaml": EXPERIMENT,
    "callbacks/counter.yaml": f"counter:\n  _target_: {EXTENSIONS}:Counter\nstop:\n  _target_: "
    f"{EXTENSIONS}:Interrupt\n",
    "logger/lines.yaml": f"_target_: {EXTENSIONS}:Lines\nname: lines\n",
    "flips/often.yaml": "# @package augment\nflip: 0.9\n",
}


@pytest.fixture
def configs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        (file := tmp_path / "my configs" / name).parent.mkdir(parents=True)
        file.write_text(text)
    return ["--config-dir", "my configs", "experiment=mine", "+flips=often"]


def repeat(folder):
    """Run the training commands that the folder's report gives."""
    assert main(["compare", str(folder), "--out=verdict"]) == 0
    with open("verdict/report.html") as report:
        for command in re.findall(r"^(?:<pre>)?vitmask (train .*?)(?:</pre>)?$", report.read(), re.MULTILINE):
            assert main(shlex.split(html.unescape(command))) == 0


@pytest.mark.slow
def test_a_config_folder_serves_a_sweep_on_two_ranks_and_its_repeat(configs, tmp_path):
    sweep = train(tmp_path / "sweep", "-m", *configs, "seed=0,1", "trainer.devices=2")
    assert record(sweep / "sdpa-seed1")["config"]["augment"]["flip"] == 0.9
    assert rows(sweep / "sdpa-seed1", "my/batches")
    repeat(sweep / "sdpa-seed1")
    assert_same_run(tmp_path / "repeat" / "1" / "sdpa-seed1", sweep / "sdpa-seed1")


@pytest.mark.usefixtures("no_report")
def test_a_run_from_a_config_folder_resumes_and_repeats_with_a_comma_in_its_label(
    configs, tmp_path, monkeypatch
):
    monkeypatch.setenv("INTERRUPT_AT", "2")
    run = train(tmp_path / "run", *configs, "model.depth=1", "attention.label=fast, and [new]", expect=143)
    monkeypatch.delenv("INTERRUPT_AT")
    resumed(run, "--config-dir", "my configs", "logger=lines")
    assert [row["step"] for row in rows(run, "train/loss", "lines")] == [3, 4]
    repeat(run)
    (repeated,) = (path.parent for path in tmp_path.glob("repeat/1/*/run.json"))
    assert record(repeated)["backend"] == "fast, and [new]"
    assert record(repeated)["config"]["augment"]["flip"] == 0.9
    assert_same_run(repeated, run)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("no_report")
def test_optuna_gets_each_jobs_top1(tmp_path, capfd):
    sweeper = ["hydra/sweeper=optuna", "hydra.sweeper.direction=maximize", "hydra.sweeper.n_trials=2"]
    sweep = train(
        tmp_path,
        "-m",
        *sweeper,
        "model.depth=1",
        "probes.enabled=false",
        "hydra.sweeper.sampler.seed=0",
        "optim.lr=interval(0.01,2)",
    )
    scores = {
        found["config"]["optim"]["lr"]: found["result"]["val/top1"]
        for found in (record(path.parent) for path in sweep.glob("*/run.json"))
    }
    best = yaml.safe_load((sweep / "optimization_results.yaml").read_text())
    assert len(scores) == 2
    assert scores[best["best_params"]["optim.lr"]] == best["best_value"] == max(scores.values())
    assert "best_value" in capfd.readouterr().out


def test_the_arguments_and_the_run_of_wandb_agent(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    monkeypatch.setenv("WANDB_RUN_ID", "abcd1234")
    typed = [
        "--attention=reference",
        "--attention.upcast=True",
        "--optim.betas=[0.8, 0.9]",
        "--optim.clip_norm=None",
    ]
    found = record(train(tmp_path, *typed, "--optim.lr=1e-05"))
    assert (found["id"], found["backend"]) == ("abcd1234", "reference+upcast")
    assert {"betas": [0.8, 0.9], "clip_norm": None, "lr": 1e-5}.items() <= found["config"]["optim"].items()
