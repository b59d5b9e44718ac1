"""The cores, GPUs and precision that a rank or a parallel job gets."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from vitmask.distributed import resources
from vitmask.distributed.cluster import RankAddress
from vitmask.distributed.devices import find_hardware
from vitmask.distributed.ranks import Ranks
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


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.fixture(autouse=True)
def _plain_machine(tmp_path, monkeypatch):
    for name in ("_CGROUP", "_CPUS"):
        monkeypatch.setattr(resources, name, tmp_path)
    monkeypatch.setattr(resources, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=10**12, total=10**12))


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 50_000}


@pytest.mark.parametrize(
    ("files", "threads", "memory"),
    [
        pytest.param({"cpu.max": "450000 100000", "memory.max": 10**9}, 4, 10**9, id="v2"),
        pytest.param(v1("cpu", 150_000) | {"memory/memory.limit_in_bytes": 10**9}, 3, 10**9, id="v1"),
        pytest.param(v1("cpu", -1) | {"memory/memory.limit_in_bytes": 2**63}, 64, 10**12, id="v1, no limit"),
        pytest.param(
            v1("cpu,cpuacct", 100_000) | {"own": "4:cpu,cpuacct:/docker/1\n3:pids:/"}, 2, 10**12, id="Docker"
        ),
        pytest.param(
            {"own": "0::/job/step", "job/cpu.max": "500000 100000", "job/step/cpu.max": "max 100000"}
            | {"job/memory.max": 2 * 10**9, "job/step/memory.max": 3 * 10**9},
            5,
            2 * 10**9,
            id="a scheduler's cgroups",
        ),
    ],
)
def test_a_lone_rank_keeps_to_its_cgroups(files, threads, memory, tmp_path, monkeypatch):
    write(tmp_path, files)
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(resources, "usable_cores", lambda: 128)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", (chosen := []).append)
    with Ranks(find_hardware(TrainerSettings.parse({"accelerator": "cpu"}), None), RankAddress()).joined():
        assert (chosen, resources.memory_limit()) == ([threads], memory)


def test_a_parallel_job_and_its_ranks_get_their_share_of_a_container(tmp_path, monkeypatch):
    write(tmp_path, {"cpu.max": "1600000 100000", "memory.max": 8 * 10**9})
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(128)))
    monkeypatch.setattr(os, "sched_setaffinity", lambda pid, cores: None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", (chosen := []).append)
    with mock.patch.dict(os.environ):
        resources.find_slots([TrainerSettings.parse({"accelerator": "cpu", "devices": 2})] * 2, 2)[0].enter()
        assert (chosen, resources.cores_of_rank(2)) == ([4], 4)
        assert resources.memory_limit() == 4 * 10**9


@pytest.mark.parametrize(
    ("jobs", "cores", "threads"),
    [
        (2, [(0, 4, 2, 6), (1, 5, 3, 7)], 2),
        (3, [(0, 4), (2, 6), (1, 5)], 1),
        (8, [(0,), (4,), (2,), (6,), (1,), (5,), (3,), (7,)], 1),
    ],
)
def test_jobs_get_whole_cores_of_one_numa_node(jobs, cores, threads, tmp_path, monkeypatch):
    for core in range(8):  # as on a Dell with two sockets, which take turns
        siblings = f"{core % 4},{core % 4 + 4}"
        write(tmp_path / f"cpu{core}", {"topology/thread_siblings_list": siblings, f"node{core % 2}": ""})
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    slots = resources.find_slots([TrainerSettings.parse({"accelerator": "cpu"})] * 8, jobs)
    assert [(slot.cores, slot.threads) for slot in slots] == [(own, threads) for own in cores]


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
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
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


@pytest.mark.parametrize(
    ("gpu", "cpu_has_bf16", "auto", "if_native"),
    [
        (None, False, "32", "32"),
        (None, True, "32", "bf16-mixed"),
        ((7, 0), True, "32", "32"),
        ((8, 0), False, "bf16-mixed", "bf16-mixed"),
    ],
)
def test_bf16_is_chosen_by_the_device_that_trains(gpu, cpu_has_bf16, auto, if_native, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: int(bool(gpu)))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: gpu)
    monkeypatch.setattr("vitmask.distributed.devices.cpu_has_bf16", lambda: cpu_has_bf16)

    def chosen(asked):
        return find_hardware(TrainerSettings.parse({"precision": asked}), None).precision

    assert [chosen("auto"), chosen("bf16-if-native"), chosen("32")] == [auto, if_native, "32"]
    if gpu == (7, 0):
        with pytest.raises(ConfigError, match="no bf16 arithmetic"):
            chosen("bf16-mixed")
    else:
        assert chosen("bf16-mixed") == "bf16-mixed"
