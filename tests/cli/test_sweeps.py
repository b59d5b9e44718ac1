import json
import os
import signal
from types import SimpleNamespace

import psutil
import pytest
import torch

from tests.commands import ROOT, Background, assert_same_run, custom, losses, record, train, train_command
from vitmask.comparison import outcomes
from vitmask.distributed import container
from vitmask.distributed.cores import usable_cores
from vitmask.distributed.slots import find_slots
from vitmask.settings import TrainerSettings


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
    saboteur = [
        *custom("tests/training/saboteurs.py", "at_step"),
        "probes.enabled=false",
        "attention.rank=0,5",
    ]
    sweep = train(tmp_path, "-m", *saboteur, "trainer.devices=2,7", expect=1)
    assert statuses(sweep) == {
        "at_step+rank=0-seed0_trainer.devices=2": "failed",
        "at_step+rank=0-seed0_trainer.devices=7": "failed",
        "at_step+rank=5-seed0_trainer.devices=2": "finished",
        "at_step+rank=5-seed0_trainer.devices=7": "failed",
    }
    assert "the real error" in capfd.readouterr().err
    assert [run["kind"] for run in verdicts(sweep)["left_out"]].count("failed") == 3


def test_ctrl_c_ends_the_sweep_and_running_it_again_goes_on(tmp_path, capfd):
    overrides = ["-m", "seed=0,1,2", "trainer.devices=2", "data.workers=1", "trainer.max_steps=20"]
    with Background(train_command(sweep := tmp_path / "sweep", *overrides)) as job:
        job.wait_for_step(sweep / "sdpa-seed1", 3)
        job.signal_group(signal.SIGINT)
        assert job.exit_code() == 130
    assert statuses(sweep) == {"sdpa-seed0": "finished", "sdpa-seed1": "interrupted"}
    finished = record(sweep / "sdpa-seed0")
    train(sweep, *overrides)
    assert capfd.readouterr().out.count("resuming after step") == 1
    assert record(sweep / "sdpa-seed0") == finished
    assert_same_run(sweep / "sdpa-seed1", train(tmp_path / "whole", "seed=1", *overrides[2:]))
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


needs_two_cores = pytest.mark.skipif(usable_cores() < 2, reason="needs two cores")


@needs_two_cores
def test_jobs_side_by_side_stop_go_on_and_give_the_same_bits(tmp_path, capfd):
    overrides = ["-m", "seed=0,1,2", "trainer.max_steps=20", "sweep.parallel=2"]
    with Background(train_command(sweep := tmp_path / "sweep", *overrides)) as job:
        job.wait_for_step(sweep / "sdpa-seed0", 2)
        cores = {tuple(process.cpu_affinity()) for process in psutil.Process(job.pid).children()}
        job.signal_group(signal.SIGINT)
        assert job.exit_code() == 130
    assert len(cores) == 2
    assert not set.intersection(*map(set, cores))
    assert statuses(sweep)["sdpa-seed0"] == "interrupted"
    assert "sdpa-seed2" not in statuses(sweep)
    train(sweep, *overrides)
    assert "[3/3] sdpa-seed" in capfd.readouterr().out
    assert "resuming after step" in (sweep / "logs" / "sdpa-seed0.log").read_text()
    assert_same_run(sweep / "sdpa-seed0", train(tmp_path / "whole", "trainer.max_steps=20"))
    assert set(statuses(sweep).values()) == {"finished"}


@pytest.mark.slow
@needs_two_cores
def test_a_job_that_fails_beside_others_is_shown(tmp_path, capfd):
    train(tmp_path, "-m", "attention=sinks,sdpa", "attention.kernel=math", "sweep.parallel=auto", expect=1)
    assert "failed. The attention config does not fit Sinks" in capfd.readouterr().out
    assert verdicts(tmp_path)["backends"]["sinks+kernel=math"]["answer"] == "unknown"


@pytest.mark.parametrize(
    ("visible", "devices", "wanted", "expected"),
    [
        (None, None, None, [("0",), ("1",), ("2",), ("3",)]),
        ("4,5,GPU-a,7", 2, None, [("4", "5"), ("GPU-a", "7")]),
        (None, None, 2, [("0",), ("1",)]),
        (None, "auto", 2, [("0", "1", "2", "3")]),
    ],
)
def test_each_job_gets_its_own_gpus_and_cores(visible, devices, wanted, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    slots = find_slots([TrainerSettings.parse({"devices": devices})] * 9, wanted)
    assert [slot.gpus for slot in slots] == expected
    assert [core for slot in slots for core in slot.cores] == list(range(8))


@pytest.mark.parametrize(
    ("cpu", "memory", "wanted", "threads"),
    [
        ("max 100000", "max", None, [8] * 8),
        ("250000 100000", "max", None, [1, 1]),
        ("50000 100000", "max", None, [1]),
        ("800000 100000", "5000000000", None, [4, 4]),
        ("200000 100000", "5000000000", 3, [1, 1, 1]),
    ],
)
def test_jobs_share_what_a_container_allows(cpu, memory, wanted, threads, tmp_path, monkeypatch):
    (tmp_path / "cpu.max").write_text(cpu)
    (tmp_path / "memory.max").write_text(memory)
    monkeypatch.setattr(container, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=10**12))
    slots = find_slots([TrainerSettings.parse({"accelerator": "cpu"})] * 8, wanted)
    assert [slot.threads for slot in slots] == threads


@pytest.mark.parametrize(
    ("margin", "looks"), [(0.01, [[0, 1, 2], [3]]), pytest.param(50, [[0, 1, 2]], marks=pytest.mark.slow)]
)
def test_seeds_are_added_until_it_settles_or_the_limit(margin, looks, tmp_path, monkeypatch):
    monkeypatch.setattr(outcomes, "at_chance", lambda runs: False)  # one step learns nothing
    settings = ["trainer.max_steps=1", "probes.enabled=false", "sweep.max_seeds=4", f"sweep.margin={margin}"]
    found = verdicts(train(tmp_path, "-m", "attention=sdpa,control", *settings))
    assert json.loads((tmp_path / "looks.json").read_text())["seeds"] == looks
    assert (found["look"], found["backends"]["control"]["seeds"]) == (len(looks), sum(looks, []))  # noqa: RUF017
    assert found["backends"]["control"]["outcome"] == ("equivalent" if margin == 50 else "inconclusive")


def test_a_sweep_under_torchrun_is_refused(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    train(tmp_path / "sweep", "-m", "seed=0,1", expect=1)
    assert "Leave out torchrun" in capfd.readouterr().err
    assert not any(tmp_path.iterdir())
