"""How many loader workers a rank gets, and what a run says when they are too few."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

from tests import datasets
from vitmask.distributed import resources
from vitmask.training import ImageDataModule

SRUN = {"SLURM_STEP_NUM_TASKS": "16", "SLURM_STEP_NUM_NODES": "2", "SLURM_CPUS_ON_NODE": "96"}
GPU = torch.device("cuda")


@pytest.fixture
def placed(tmp_path, monkeypatch):
    """A data module as rank 0 of a node, with that many cores in sight."""

    def place(visible, ranks=8, variables=(), device=GPU, gigabytes=1000, limits=(), **options):
        others = {name: value for name, value in os.environ.items() if not name.startswith("SLURM_")}
        monkeypatch.setattr(resources, "usable_cores", lambda: visible)
        monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=gigabytes * 10**9))
        monkeypatch.setattr(resources, "_CGROUP", tmp_path / ".cgroup")
        for name, limit in dict(limits).items():
            datasets.write(tmp_path / ".cgroup" / name, f"{limit}\n".encode())
        data = ImageDataModule(datasets.folders(tmp_path), 224, 1024, **options)
        data.setup("fit")
        with mock.patch.dict(os.environ, others | dict(variables), clear=True):
            data.place(device, 0, ranks, ranks, 1)
        return data

    return place


@pytest.mark.parametrize(
    ("launch", "threads", "workers"),
    [
        pytest.param({"visible": 96}, 12, 11, id="vitmask or torchrun"),
        pytest.param({"visible": 32, "ranks": 1}, 32, 31, id="one H100"),
        pytest.param({"visible": 2}, 1, 1, id="fewer cores than ranks"),
        pytest.param({"visible": 12, "variables": SRUN | {"SLURM_CPUS_PER_TASK": "12"}}, 12, 11, id="srun"),
        pytest.param(
            {"visible": 128, "variables": SRUN | {"SLURM_CPUS_PER_TASK": "10"}}, 10, 9, id="unbound"
        ),
        pytest.param({"visible": 96, "variables": SRUN}, 12, 11, id="srun with whole nodes"),
        pytest.param(
            {"visible": 96, "variables": SRUN | {"SLURM_STEP_NUM_TASKS": "2"}}, 12, 11, id="srun torchrun"
        ),
        pytest.param({"visible": 96, "variables": {"SLURM_NTASKS": "8"}}, 12, 11, id="a batch script"),
        pytest.param({"visible": 64, "ranks": 1, "gigabytes": 16}, 64, 12, id="little memory"),
        pytest.param({"visible": 128, "ranks": 1, "limits": {"cpu.max": "800000 100000"}}, 8, 7, id="a pod"),
        pytest.param(
            {"visible": 96, "limits": {"cpu.max": "max 100000", "memory.max": "max"}}, 12, 11, id="max"
        ),
        pytest.param(
            {"visible": 64, "ranks": 1, "limits": {"memory.max": 16 * 10**9}}, 64, 12, id="a small pod"
        ),
        pytest.param({"visible": 96, "device": torch.device("cpu")}, 12, 0, id="a CPU"),
        pytest.param({"visible": 96, "workers": 3}, 12, 3, id="as set"),
    ],
)
def test_each_launcher_gives_a_rank_its_threads_and_workers(placed, launch, threads, workers):
    data = placed(**launch)
    assert (data.cores, data.workers) == (threads, workers)


@pytest.mark.parametrize("free", [0, 10**12])
def test_batches_arrive_when_shared_memory_is_short_or_runs_out(free, monkeypatch):
    def first_batch(workers):
        (data := ImageDataModule(workers=workers, augment={"mixup": 1.0})).setup("fit")
        try:
            return data.on_device(next(iter(data.train_dataloader())))
        finally:
            data.teardown("fit")

    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=free))
    monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", mock.Mock(side_effect=RuntimeError("full")))
    monkeypatch.setattr(
        "vitmask.data.loader.DataLoader",
        lambda *a, **k: DataLoader(*a, **k, timeout=60 * bool(k["num_workers"])),
    )
    torch.testing.assert_close(first_batch(1), first_batch(0), rtol=0, atol=0)


def test_the_sample_needs_no_workers():
    (data := ImageDataModule()).setup("fit")
    data.place(GPU, 0, 1, 1, 1)
    assert data.workers == 0


def test_the_advice_fits_the_run(placed):
    policy = {"rand_augment": "rand-m9"}
    advice = placed(96, augment=policy).what_would_help(0.5)
    assert "11 loader worker(s) and 12 core(s)" in advice
    assert all(part in advice for part in ("23 cores for 22 workers", "augment.on_device=true"))
    assert not any(part in advice for part in ("vitmask pack", "local disk"))  # small images, and in memory
    advice = placed(96, workers=2, augment=policy | {"on_device": True}).what_would_help(0.5)
    assert "data.workers=4" in advice
    assert "on_device" not in advice
