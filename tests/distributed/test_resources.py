"""The cores, GPUs and precision that a rank or a parallel job gets."""

import os
from types import SimpleNamespace

import pytest
import torch

from vitmask.distributed import resources
from vitmask.distributed.cluster import RankAddress
from vitmask.distributed.devices import find_hardware
from vitmask.errors import ConfigError
from vitmask.settings import TrainerSettings

SRUN = {"SLURM_STEP_NUM_TASKS": 16, "SLURM_STEP_NUM_NODES": 2, "SLURM_CPUS_ON_NODE": 96}
ONE_TASK_PER_NODE = SRUN | {"SLURM_STEP_NUM_TASKS": 2, "SLURM_CPUS_PER_TASK": 96}


@pytest.mark.parametrize(
    ("variables", "visible", "own"),
    [
        pytest.param({}, 96, 12, id="vitmask or torchrun"),
        pytest.param({}, 2, 1, id="fewer cores than ranks"),
        pytest.param(SRUN | {"SLURM_CPUS_PER_TASK": 12}, 12, 12, id="srun"),
        pytest.param(SRUN | {"SLURM_CPUS_PER_TASK": 10}, 128, 10, id="srun, unbound"),
        pytest.param(SRUN, 96, 12, id="srun with whole nodes"),
        pytest.param(SRUN | {"SLURM_CPUS_PER_TASK": 12}, 1, 1, id="srun that did not inherit the count"),
        pytest.param(ONE_TASK_PER_NODE, 96, 12, id="srun torchrun"),
        pytest.param({"SLURM_NTASKS": 8, "SLURM_CPUS_PER_TASK": 12}, 96, 12, id="a batch script"),
        pytest.param(SRUN | {"SLURM_JOB_NAME": "bash", "SLURM_CPUS_PER_TASK": 16}, 16, 2, id="srun --pty"),
    ],
)
def test_the_cores_of_each_of_eight_ranks(environment, monkeypatch, variables, visible, own):
    environment(variables)
    monkeypatch.setattr(resources, "usable_cores", lambda: visible)
    assert resources.cores_of_rank(8) == own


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
    slots = resources.find_slots([TrainerSettings.parse({"devices": devices})] * 9, wanted)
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
    monkeypatch.setattr(resources, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=10**12))
    slots = resources.find_slots([TrainerSettings.parse({"accelerator": "cpu"})] * 8, wanted)
    assert [slot.threads for slot in slots] == threads


def test_apples_gpu_is_used_when_asked_for(monkeypatch):
    def device(**trainer):
        return find_hardware(TrainerSettings.parse(trainer), None).device(RankAddress()).type

    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: True)
    expected = {"mps": "mps", "gpu": "mps", "auto": "cpu", "cpu": "cpu"}
    assert {name: device(accelerator=name) for name in expected} == expected
    with pytest.raises(ConfigError, match="serves one process"):
        device(accelerator="mps", devices=2)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: False)
    with pytest.raises(ConfigError, match="needs a Mac"):
        device(accelerator="mps")
