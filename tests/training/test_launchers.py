"""What each way of starting ranks leaves in the environment, and what a rank makes of it."""

import os
import subprocess
from types import SimpleNamespace

import psutil
import pytest

from tests.commands import srun_tasks, train, wait_until
from vitmask.distributed import cores, rendezvous
from vitmask.distributed.devices import RankAddress, find_hardware
from vitmask.distributed.launchers import refuse_sweep_under_launcher
from vitmask.errors import ConfigError
from vitmask.settings import TrainerSettings
from vitmask.training.cluster import find_launcher

SRUN = {"SLURM_STEP_NUM_TASKS": 16, "SLURM_STEP_NUM_NODES": 2, "SLURM_CPUS_ON_NODE": 96}
ONE_TASK_PER_NODE = SRUN | {"SLURM_STEP_NUM_TASKS": 2, "SLURM_CPUS_PER_TASK": 96}


@pytest.fixture
def environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("SLURM_", "MASTER_"))]:
        monkeypatch.delenv(name)
    return lambda variables: [monkeypatch.setenv(name, str(value)) for name, value in variables.items()]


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
    monkeypatch.setattr(cores, "usable_cores", lambda: visible)
    assert cores.cores_of_rank(8) == own


TASK = SRUN | {"SLURM_JOB_ID": 1234, "SLURM_NODELIST": "node[03-09]", "SLURM_PROCID": 9, "SLURM_LOCALID": 1}


@pytest.mark.parametrize(
    ("variables", "address"),
    [
        ({}, "tcp://node03:16234"),
        ({"SLURM_STEP_NODELIST": "node[05,07]", "SLURM_STEP_ID": 1}, "tcp://node05:17231"),
        ({"MASTER_ADDR": "head", "MASTER_PORT": 29500}, "tcp://head:29500"),
    ],
)
def test_srun_gives_each_task_its_address(environment, variables, address):
    environment(TASK | variables)
    launcher = find_launcher()
    assert (launcher.address, launcher.world, launcher.per_node) == (RankAddress(9, 1, address), 16, 8)
    with pytest.raises(ConfigError, match="submitit_slurm"):
        refuse_sweep_under_launcher()


def test_tasks_that_are_spread_unevenly_are_refused(environment):
    environment(TASK | {"SLURM_STEP_TASKS_PER_NODE": "15,1"})
    with pytest.raises(ConfigError, match="--ntasks-per-node"):
        find_launcher()


@pytest.mark.parametrize(
    "variables",
    [{"SLURM_NTASKS": 8}, TASK | {"SLURM_JOB_NAME": "bash"}, TASK | {"SLURM_JOB_NAME": "interactive"}],
)
def test_a_batch_script_or_an_interactive_job_runs_alone(environment, variables):
    environment(variables)
    assert find_launcher() is None
    refuse_sweep_under_launcher()


@pytest.mark.parametrize(
    ("task", "job_name", "is_rank"),
    [(["sh"], "my job", False), (["sh", "-c", "read line"], "bash", True), (["cat"], "interactive", True)],
)
def test_the_task_itself_tells_a_shell_from_a_real_srun_inside_one(environment, task, job_name, is_rank):
    with subprocess.Popen(task, stdin=subprocess.PIPE) as process:
        wait_until(lambda: psutil.Process(process.pid).cmdline() == task)
        environment(TASK | {"SLURM_JOB_NAME": job_name, "SLURM_TASK_PID": process.pid})
        assert (find_launcher() is not None) == is_rank


def test_a_rank_that_never_starts_is_named(environment, monkeypatch, tmp_path, capfd):
    monkeypatch.setattr(rendezvous, "_SECONDS_IN_SILENCE", 0.3)
    monkeypatch.setattr(rendezvous, "_SECONDS_TO_ARRIVE", 0.6)
    environment(srun_tasks(3)[0])
    assert not train(tmp_path / "run", expect=1).exists()
    printed = capfd.readouterr().err
    assert "Still waiting for ranks 1, 2 to start" in printed
    assert "Gave up waiting for ranks 1, 2" in printed


def test_the_store_waits_as_long_as_the_slowest_rank_may_take(tmp_path):
    store = rendezvous.meet(RankAddress(0, 0, f"file://{tmp_path}/store"), world=1, nodes=1)
    assert store.timeout == rendezvous.SLOWEST_RANK


@pytest.mark.parametrize(
    ("own_name", "main_addresses", "interface"),
    [
        pytest.param("127.0.1.1", ["127.0.1.1", "192.0.2.1"], "eth1", id="Debian"),
        pytest.param("", ["192.0.2.1", "192.0.2.1"], "eth1", id="a name that does not resolve"),
        pytest.param("198.51.100.7", ["192.0.2.1", "192.0.2.1"], None, id="gloo's own choice is sound"),
        pytest.param("127.0.1.1", ["127.0.0.1", "127.0.0.1"], None, id="one machine"),
    ],
)
def test_gloo_gets_the_interface_that_leads_to_rank_0(monkeypatch, own_name, main_addresses, interface):
    cards = {"lo": "127.0.0.1", "docker0": "198.51.100.7", "eth1": "192.0.2.2"}
    monkeypatch.setattr(rendezvous, "_resolved", lambda host: own_name)
    monkeypatch.setattr(rendezvous, "_source_address", {"192.0.2.1": "192.0.2.2"}.get)
    monkeypatch.setattr(
        psutil, "net_if_addrs", lambda: {name: [SimpleNamespace(address=own)] for name, own in cards.items()}
    )
    assert rendezvous.gloo_interface(main_addresses) == interface


def test_the_route_to_loopback_starts_there():
    assert rendezvous._source_address("127.0.0.1") == "127.0.0.1"


def test_apples_gpu_is_used_when_asked_for(monkeypatch):
    def device(**trainer):
        return find_hardware(TrainerSettings.parse(trainer), None).device(RankAddress()).type

    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: True)
    assert [device(accelerator=name) for name in ("mps", "gpu", "auto", "cpu")] == [
        "mps",
        "mps",
        "cpu",
        "cpu",
    ]
    with pytest.raises(ConfigError, match="serves one process"):
        device(accelerator="mps", devices=2)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: False)
    with pytest.raises(ConfigError, match="needs a Mac"):
        device(accelerator="mps")
