"""When a sweep runs its jobs side by side without being asked to."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import timm
import torch

from tests.commands import record, train
from vitmask.cli.compose import compose
from vitmask.distributed import resources
from vitmask.settings import Settings
from vitmask.sweeps import room
from vitmask.sweeps.jobs import Job

VIT_B = ["model=vit_base", "data.batch_size=64"]


@pytest.fixture
def machine(monkeypatch):
    """Eight cores and 32 GB."""
    monkeypatch.setattr(resources, "_core_ids", lambda: list(range(8)))
    monkeypatch.setattr(resources, "_physical_cores", lambda cores: [[core] for core in cores])
    monkeypatch.setattr(resources, "_cgroup_values", lambda *files: [])
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=32e9, available=32e9))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(torch, "set_num_threads", lambda threads: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    return monkeypatch


def threads_of_slots(*overrides, jobs=12, path=Path("nowhere")):
    job = Job(1, path, compose(list(overrides)), print)
    return [slot.threads for slot in room.safe_slots([job] * jobs)]


@pytest.mark.parametrize(
    ("overrides", "jobs", "threads"),
    [
        ([], 12, [1] * 8),
        ([], 2, [4, 4]),
        ([], 1, []),
        (VIT_B, 12, []),
        (["trainer.max_time=00:00:01:00"], 12, []),
        (["model._target_=mine.py:Net"], 12, []),
        (["model.depht=3"], 12, []),
    ],
)
def test_only_jobs_that_are_known_to_fit_share_the_cores(machine, overrides, jobs, threads):
    assert threads_of_slots(*overrides, jobs=jobs) == threads


def test_no_gpu_or_core_is_taken_that_one_job_would_leave(machine):
    machine.setattr(torch, "get_num_threads", lambda: 4)  # OMP_NUM_THREADS=4
    assert threads_of_slots(jobs=2) == [2, 2]
    machine.setattr(torch.cuda, "device_count", lambda: 8)
    assert threads_of_slots() == []
    assert threads_of_slots("trainer.accelerator=cpu") == [1] * 4


def test_a_job_that_stopped_in_turn_goes_on_with_its_threads(tmp_path, request):
    stored = record(train(tmp_path, "trainer.max_steps=1", "probes.enabled=false"))
    request.getfixturevalue("machine")
    stopped = stored | {"status": "interrupted", "devices": stored["devices"] | {"threads": 8}}
    Job(1, tmp_path, {}, print).directory.write(stopped)
    assert threads_of_slots(path=tmp_path) == []


def test_the_estimate_covers_what_a_real_pass_keeps():
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        timm.create_model("vit_tiny_patch16_224", depth=2)(torch.zeros(1, 3, 224, 224))
    real = 1000 * sum({t.data_ptr(): t.nbytes for t in kept if t.grad_fn is not None}.values())
    settings = Settings.parse(compose(["model=vit_tiny", "model.depth=2", "data.batch_size=1000"]))
    assert 1.5 * real < room.job_bytes(settings) < 5 * real
