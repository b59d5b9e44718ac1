"""Sweeps that really train: in turn and side by side, with failures, stops and added seeds."""

import json
import signal

import psutil
import pytest

from tests.commands import ROOT, Background, assert_same_run, custom, losses, record, train, train_command
from vitmask.comparison import outcomes
from vitmask.distributed.resources import usable_cores

TINY = ["model.depth=1", "probes.enabled=false"]
LONG = [*TINY, "trainer.max_steps=20"]
needs_two_cores = pytest.mark.skipif(usable_cores() < 2, reason="needs two cores")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"), *LONG, "seed=1")


def statuses(sweep):
    return {path.parent.name: record(path.parent)["status"] for path in sweep.glob("*/run.json")}


def verdicts(folder):
    return json.loads((folder / "comparison.json").read_text())


@pytest.mark.slow
def test_each_job_gets_its_own_ranks_and_directory(tmp_path):
    sweep = train(tmp_path / "sweep", "-m", "attention=sdpa,reference", "seed=0,1", "trainer.devices=2")
    assert statuses(sweep) == {
        f"{name}-seed{seed}": "finished" for name in ("sdpa", "reference") for seed in (0, 1)
    }
    alone = train(tmp_path / "alone", "attention=reference", "seed=1", "trainer.devices=2")
    assert_same_run(sweep / "reference-seed1", alone)
    assert verdicts(sweep)["backends"]["reference"]["seeds"] == [0, 1]


def test_failed_jobs_are_listed_and_the_others_still_run(tmp_path, capfd):
    saboteur = [*custom("tests/training/saboteurs.py", "at_step"), "attention.rank=0,5"]
    sweep = train(tmp_path, "-m", "probes.enabled=false", *saboteur, "optim.lr=-1,1", expect=1)
    assert statuses(sweep) == {
        "at_step+rank=0-seed0_optim.lr=-1": "failed",
        "at_step+rank=0-seed0_optim.lr=1": "failed",
        "at_step+rank=5-seed0_optim.lr=-1": "failed",
        "at_step+rank=5-seed0_optim.lr=1": "finished",
    }
    errors = capfd.readouterr().err
    assert "the real error" in errors
    assert "optim.lr=-1 is not valid" in errors.splitlines()[-1]
    assert [run["kind"] for run in verdicts(sweep)["left_out"]].count("failed") == 3


@pytest.mark.usefixtures("no_report")
def test_ctrl_c_ends_the_sweep_and_running_it_again_goes_on(unbroken, tmp_path, capfd):
    overrides = ["-m", "seed=0,1,2", *LONG]
    with Background(train_command(sweep := tmp_path / "sweep", *overrides)) as job:
        job.wait_for_step(sweep / "sdpa-seed1", 1)
        job.signal_group(signal.SIGINT)
        assert job.exit_code() == 130
    assert statuses(sweep) == {"sdpa-seed0": "finished", "sdpa-seed1": "interrupted"}
    finished = record(sweep / "sdpa-seed0")
    train(sweep, *overrides)
    assert capfd.readouterr().out.count("resuming after step") == 1
    assert record(sweep / "sdpa-seed0") == finished
    assert_same_run(sweep / "sdpa-seed1", unbroken)
    assert set(statuses(sweep).values()) == {"finished"}


@pytest.mark.slow
def test_the_examples_sweep_from_a_file_and_a_module_with_their_own_arguments(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    both = "examples/softcap_attention.py:softcap_attention,examples.sigmoid_attention.sigmoid_attention"
    sweep = train(tmp_path / "both", "-m", "attention=custom", f"attention.fn={both}", "input=native")
    assert set(verdicts(sweep)["backends"]) == {"softcap_attention", "sigmoid_attention"}
    assert verdicts(sweep)["backends"]["sigmoid_attention"]["numerics"] == "different"
    for run in sweep.glob("s*-seed0*"):
        assert {f"attention.fn={fn}" for fn in both.split(",")} & set(record(run)["command"])
    caps = train(
        tmp_path / "caps",
        "-m",
        *custom("examples/softcap_attention.py", "softcap_attention"),
        "+attention.cap=0.01,1e6",
    )
    low, high = sorted(caps.glob("softcap*"))
    plain = losses(train(tmp_path / "plain"))
    assert max(abs(a - b) for a, b in zip(losses(high), plain, strict=True)) < 1e-5
    assert max(abs(a - b) for a, b in zip(losses(low), plain, strict=True)) > 1e-5


@pytest.mark.slow
def test_submitits_local_executor(tmp_path):
    launcher = ["hydra/launcher=submitit_local", "hydra.launcher.timeout_min=10"]
    sweep = train(tmp_path / "sweep", "-m", "attention=sdpa,masked_safe", "trainer.devices=2", *launcher)
    assert statuses(sweep) == {"sdpa-seed0": "finished", "masked_safe-seed0": "finished"}
    assert_same_run(sweep / "sdpa-seed0", train(tmp_path / "alone", "trainer.devices=2"))
    assert verdicts(sweep)["backends"]["masked_safe"]["numerics"] == "rounding"


@needs_two_cores
@pytest.mark.usefixtures("no_report")
def test_jobs_side_by_side_stop_go_on_and_give_the_same_bits(unbroken, tmp_path, capfd):
    overrides = ["-m", "seed=1,0,-1", *LONG, "sweep.parallel=2"]
    with Background(train_command(sweep := tmp_path / "sweep", *overrides)) as job:
        job.wait_for_step(sweep / "sdpa-seed1", 1)
        cores = {tuple(process.cpu_affinity()) for process in psutil.Process(job.pid).children()}
        job.signal_group(signal.SIGINT)
        assert job.exit_code() == 130
    assert len(cores) == 2
    assert not set.intersection(*map(set, cores))
    assert statuses(sweep)["sdpa-seed1"] == "interrupted"
    assert "sdpa-seed-1" not in statuses(sweep)
    capfd.readouterr()
    train(sweep, *overrides, expect=1)
    shown = capfd.readouterr().out
    assert "[3/3] sdpa-seed" in shown
    assert "sdpa-seed-1 failed. seed=-1 is not valid" in shown
    assert shown.count("Warning: The warm-up") == 1  # which both of the other jobs gave
    assert "resuming after step" in (sweep / "logs" / "sdpa-seed1.log").read_text()
    assert_same_run(sweep / "sdpa-seed1", unbroken)
    assert statuses(sweep) == {"sdpa-seed1": "finished", "sdpa-seed0": "finished", "sdpa-seed-1": "failed"}


@pytest.mark.slow
@needs_two_cores
def test_a_job_that_fails_beside_others_is_shown(tmp_path, capfd):
    train(tmp_path, "-m", "attention=sinks,sdpa", "attention.kernel=math", "sweep.parallel=auto", expect=1)
    assert "failed. The attention config does not fit Sinks" in capfd.readouterr().out
    assert verdicts(tmp_path)["backends"]["sinks+kernel=math"]["answer"] == "unknown"


@pytest.mark.parametrize(
    ("margin", "looks"), [(0.01, [[0, 1, 2], [3]]), pytest.param(50, [[0, 1, 2]], marks=pytest.mark.slow)]
)
def test_seeds_are_added_until_it_settles_or_the_limit(margin, looks, tmp_path, monkeypatch):
    monkeypatch.setattr(outcomes, "at_chance", lambda runs: False)  # one step learns nothing
    settings = [*TINY, "trainer.max_steps=1", "sweep.max_seeds=4", f"sweep.margin={margin}"]
    found = verdicts(train(tmp_path, "-m", "attention=sdpa,control", *settings))
    assert json.loads((tmp_path / "looks.json").read_text())["seeds"] == looks
    assert (found["look"], found["backends"]["control"]["seeds"]) == (len(looks), sum(looks, []))  # noqa: RUF017
    assert found["backends"]["control"]["outcome"] == ("equivalent" if margin == 50 else "inconclusive")


def test_a_sweep_under_torchrun_is_refused(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    train(tmp_path / "sweep", "-m", "seed=0,1", expect=1)
    assert "Leave out torchrun" in capfd.readouterr().err
    assert not any(tmp_path.iterdir())
