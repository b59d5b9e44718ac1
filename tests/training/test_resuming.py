import os
import resource
import shutil
import signal
import subprocess
import sys

import pytest
import torch

from tests import datasets
from tests.commands import (
    ROOT,
    Background,
    assert_same_run,
    checkpoint,
    custom,
    interrupted,
    losses,
    record,
    resumed,
    rows,
    train,
    train_command,
)
from vitmask.cli.main import main
from vitmask.training import ViTClassifier

EVERYTHING = [
    "model.embed_dim=16",
    "model.depth=1",
    "model.proj_drop_rate=0.1",
    "model.attn_drop_rate=0.1",
    "augment=standard",
    "optim.ema_decay=0.9",
    "optim.warmup_steps=10",
    "trainer.accumulate_grad_batches=2",
    "trainer.max_steps=20",
    "trainer.val_check_interval=15",
]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    made = {}

    def run_on(devices):
        if devices not in made:
            made[devices] = train(
                tmp_path_factory.mktemp("unbroken"), *EVERYTHING, f"trainer.devices={devices}"
            )
        return made[devices]

    return run_on


def stopped(directory, *overrides, step=3, stop=lambda job: job.signal_group(signal.SIGTERM)):
    with Background(train_command(directory, *overrides)) as job:
        job.wait_for_step(directory, step)
        stop(job)
        return job.exit_code()


def last_rank(job):
    return max(process.pid for process in job.family if process.ppid() == job.pid)


@pytest.mark.parametrize(
    ("devices", "stop", "code"),
    [
        (1, lambda job: job.signal_group(signal.SIGTERM), 143),
        pytest.param(2, lambda job: job.signal_group(signal.SIGTERM), 143, marks=pytest.mark.slow),
        pytest.param(2, lambda job: job.signal_group(signal.SIGINT), 130, marks=pytest.mark.slow),
        pytest.param(2, lambda job: os.kill(job.pid, signal.SIGTERM), 143, marks=pytest.mark.slow),
        pytest.param(3, lambda job: os.kill(last_rank(job), signal.SIGTERM), 143, marks=pytest.mark.slow),
    ],
    ids=["group", "group of two", "Ctrl-C", "launcher only", "one rank only"],
)
def test_a_signal_saves_the_step_and_resuming_gives_the_same_bits(
    devices, stop, code, unbroken, tmp_path, capfd
):
    where = [f"trainer.devices={devices}", f"data.workers={int(devices < 3)}"]
    assert stopped(tmp_path, *EVERYTHING, *where, stop=stop) == code
    assert record(tmp_path)["status"] == "interrupted"
    assert 3 <= checkpoint(tmp_path)["step"] == rows(tmp_path)[-1]["step"] < 20
    printed = capfd.readouterr()
    assert f"vitmask resume {tmp_path}" in printed.out
    assert not printed.err
    assert main(["resume", str(tmp_path)]) == 0
    assert_same_run(tmp_path, unbroken(devices))
    assert rows(tmp_path, file="probes.jsonl") == rows(unbroken(devices), file="probes.jsonl")


@pytest.mark.parametrize(
    ("devices", "whole_group"),
    [
        (1, True),
        pytest.param(2, True, marks=pytest.mark.slow),
        pytest.param(2, False, marks=pytest.mark.slow),
    ],
)
def test_the_same_command_goes_on_after_sigkill(devices, whole_group, unbroken, tmp_path):
    overrides = [*EVERYTHING, f"trainer.devices={devices}", "checkpoint.every_n_steps=7"]
    stopped(
        tmp_path,
        *overrides,
        step=10,
        stop=lambda job: (os.killpg if whole_group else os.kill)(job.pid, signal.SIGKILL),
    )
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 99, "train/lo')
    assert_same_run(train(tmp_path, *overrides), unbroken(devices))


def test_a_validation_that_was_cut_short_is_run(unbroken, tmp_path, monkeypatch):
    for step in (15, 20):

        def interrupt(module, step=step):
            if module.global_step == step:
                signal.raise_signal(signal.SIGTERM)

        with monkeypatch.context() as patch:
            patch.setattr(ViTClassifier, "on_validation_model_zero_grad", interrupt)
            train(tmp_path, *EVERYTHING, expect=143)
        assert (rows(tmp_path)[-1]["step"], "val/loss" in rows(tmp_path)[-1]) == (step, False)
    assert_same_run(train(tmp_path, *EVERYTHING), unbroken(1))


def test_the_loss_scale_the_control_and_an_optimisers_own_state_resume_exactly(tmp_path):
    settings = ["trainer.precision=16-mixed", "attention=control", "optim.name=lookahead_adam"]
    settings += ["trainer.max_steps=14", "model.depth=1", "model.embed_dim=16"]
    run = resumed(interrupted(tmp_path / "run", 8, *settings))
    assert_same_run(run, train(tmp_path / "whole", *settings))


def test_resuming_elsewhere_on_other_devices_without_the_first_weights(tmp_path):
    root, weights = datasets.folders(tmp_path / "data"), train(tmp_path / "weights", "model.depth=1")
    common = [*datasets.on(root), f"model.weights={weights}", "trainer.max_steps=6", "model.depth=1"]
    whole = train(tmp_path / "whole", *common)
    interrupted(tmp_path / "run", 4, *common)
    shutil.rmtree(weights)
    run, root = (tmp_path / "run").rename(tmp_path / "moved"), root.rename(tmp_path / "moved data")
    assert main(["resume", str(run), "trainer.devices=2", f"data.root={root}", "callbacks=none"]) == 0
    assert losses(run) == pytest.approx(losses(whole), abs=1e-4)
    assert record(run)["devices"]["per_node"] == 2


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_changed_recipe_data_set_or_function_is_refused_and_nothing_is_lost(tmp_path, capfd):
    root, source = datasets.folders(tmp_path / "data"), tmp_path / "mine.py"
    source.write_text((ROOT / "examples" / "softcap_attention.py").read_text())
    common = [*datasets.on(root), *custom(source, "softcap_attention")]
    before = contents(run := train(tmp_path / "run", *common))

    def refused(*overrides):
        train(run, *common, *overrides, expect=1)
        return capfd.readouterr().err

    assert "optim.lr was 0.0005 and is now 0.1" in refused("optim.lr=0.1", "trainer.devices=2")
    assert "attention.cap was None and is now 5" in refused("attention.cap=5")
    source.write_text(source.read_text() + "# a comment changes nothing\n")
    train(run, *common)
    assert "finished already" in capfd.readouterr().out
    source.write_text(source.read_text().replace("30.0", "31.25"))
    assert "the code of" in refused()
    next(root.glob("train/*/*")).write_bytes(datasets.encoded(datasets.picture(99)))
    assert "the training data was" in refused()
    assert contents(run) == before


def test_a_directory_in_use_is_refused(tmp_path, capfd):
    with Background(train_command(tmp_path, "trainer.max_steps=99999")) as job:
        job.wait_for_step(tmp_path, 1)
        train(tmp_path, "trainer.max_steps=99999", "trainer.devices=2", expect=1)
        assert main(["resume", str(tmp_path)]) == 1
        assert capfd.readouterr().err.count("in use by a live run") == 2
        assert record(tmp_path)["status"] == "running"


def test_a_full_disk_leaves_the_last_checkpoint_whole(unbroken, tmp_path, capfd):
    def fill_disk(job):
        resource.prlimit(job.pid, resource.RLIMIT_FSIZE, (50_000, 50_000))

    if sys.platform != "linux":
        pytest.skip("needs prlimit")
    overrides = [*EVERYTHING, "checkpoint.every_n_steps=2"]
    assert stopped(tmp_path, *overrides, step=5, stop=fill_disk) == 1
    assert "Free some space" in capfd.readouterr().err
    assert checkpoint(tmp_path)["step"] >= 4
    assert os.listdir(tmp_path / "checkpoints") == ["last.ckpt"]
    assert_same_run(train(tmp_path, *overrides), unbroken(1))


@pytest.mark.slow
def test_twenty_kills_at_random_moments():
    assert subprocess.run([sys.executable, ROOT / "scripts" / "kill_soak.py", "--kills=20"]).returncode == 0


def test_a_run_goes_on_with_the_fewer_threads_that_it_had(tmp_path, monkeypatch):
    run = interrupted(tmp_path / "run", 2)
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr("vitmask.distributed.resources.cores_of_rank", lambda ranks: 2)
    threads = [2]  # real ones would hang the processes that later tests fork
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    monkeypatch.setenv("OMP_WAIT_POLICY", "PASSIVE")
    assert record(resumed(run))["devices"]["threads"] == 1
