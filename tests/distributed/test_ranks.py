"""Several ranks train as one does, and fail with one clear error."""

import gc
import os
import socket
import subprocess
import sys
import weakref

import pytest

from tests import datasets
from tests.commands import QUICK, ROOT, assert_same_run, losses, record, rows, train
from tests.distributed.mishaps import mishap
from vitmask.distributed.processes import Child, Ending

SMALL = ["model.depth=1", "probes.enabled=false"]


@pytest.mark.parametrize("shape", [pytest.param("fixed", marks=pytest.mark.slow), "native"])
def test_ranks_and_accumulation_change_only_rounding(shape, tmp_path):
    common = [
        f"input={shape}",
        "augment=standard",
        "augment.erase=0.3",
        "augment.repeats=2",
        "trainer.max_steps=20",
        "data.batch_size=18",
    ]
    alone = train(tmp_path / "1", *common)
    for devices, accumulate in [(2, 1), (3, 2)]:
        run = train(
            tmp_path / str(devices),
            *common,
            f"trainer.devices={devices}",
            f"trainer.accumulate_grad_batches={accumulate}",
        )
        assert losses(run) == pytest.approx(losses(alone), abs=1e-4)
        assert rows(run, "val/count")[0] == pytest.approx(rows(alone, "val/count")[0], abs=1e-4)
        assert record(run)["devices"]["per_node"] == devices


@pytest.mark.parametrize("images", [5, 2])
def test_every_validation_image_counts_once(images, tmp_path):
    root = datasets.folders(tmp_path / "data")
    for file in sorted(root.glob("val/*/*"))[images:]:
        file.unlink()
    alone, shared = (
        train(tmp_path / str(n), *datasets.on(root), "data.batch_size=3", f"trainer.devices={n}")
        for n in (1, 3)
    )
    assert rows(shared, "val/count")[0]["val/count"] == images
    assert rows(shared, "val/count")[0] == pytest.approx(rows(alone, "val/count")[0], abs=1e-4)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("attention", ["sdpa", "masked_safe"])
@pytest.mark.slow
def test_two_compiled_ranks_follow_the_eager_curve(backend, attention, tmp_path):
    common = [f"attention={attention}", "trainer.devices=2", "trainer.accumulate_grad_batches=2"]
    compiled = train(tmp_path / "compiled", *common, f"trainer.compile={backend}")
    assert losses(compiled) == pytest.approx(losses(train(tmp_path / "eager", *common)), abs=1e-5)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(
    ("action", "error"),
    [("raise", "ZeroDivisionError on rank {}: the real error"), ("die", "Rank {} was killed by SIGKILL")],
)
def test_a_failure_on_one_rank_ends_the_job_with_the_real_error(rank, action, error, tmp_path, capfd):
    overrides = [*mishap(action, step=2, rank=rank), "trainer.devices=2", "data.workers=1", *SMALL]
    run = train(tmp_path, *overrides, expect=1)
    assert capfd.readouterr().err.count(error.format(rank)) == 1
    assert record(run)["status"] == "failed"
    assert record(run)["error"].startswith(error.format(rank))


def test_a_forked_child_leaves_its_parents_garbage_alone(tmp_path):
    def cycle():
        pass

    cycle.itself = cycle
    weakref.finalize(cycle, lambda: (tmp_path / str(os.getpid())).touch())
    gc.collect()  # it is now among the old objects, which are seldom collected
    del cycle
    child = Child(lambda signals: gc.collect(), "The child", "fork")
    child.process.join()
    gc.collect()
    assert child.poll() == Ending()
    assert [file.name for file in tmp_path.iterdir()] == [str(os.getpid())]


@pytest.mark.slow
def test_spawned_ranks_as_on_a_gpu_give_the_same_bits(tmp_path, monkeypatch):
    forked = train(tmp_path / "forked", "trainer.devices=2", "data.workers=1")
    monkeypatch.setattr("vitmask.cli.launch.start_method", lambda: "spawn")
    assert_same_run(train(tmp_path / "spawned", "trainer.devices=2", "data.workers=1"), forked)


def two_torchrun_nodes(folder, *overrides):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    nodes = [
        subprocess.Popen(
            [
                *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={node}"),
                *("--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"),
                *(ROOT / "train.py", *QUICK, f"hydra.run.dir=stamp{node}", *own),
            ],
            cwd=folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for node, own in enumerate(overrides)
    ]
    try:
        return [(node.communicate(timeout=240)[0], node.returncode) for node in nodes]
    finally:
        for node in nodes:
            node.terminate()


def test_two_torchrun_nodes_share_one_directory(tmp_path):
    results = two_torchrun_nodes(tmp_path, ["trainer.num_nodes=2"], ["trainer.num_nodes=2"])
    assert [code for _, code in results] == [0, 0], results
    assert [path.name for path in tmp_path.iterdir()] == ["stamp0"]
    assert record(tmp_path / "stamp0")["devices"]["nodes"] == 2
    assert_same_run(tmp_path / "stamp0", train(tmp_path / "local", "trainer.devices=2"))


@pytest.mark.slow
def test_ranks_with_different_backends_are_refused(tmp_path):
    for output, code in two_torchrun_nodes(tmp_path, ["attention=sdpa"], ["attention=reference"]):
        assert code != 0
        assert "attention.name: sdpa and reference" in output
    assert not any(tmp_path.iterdir())
