"""What each way of starting ranks leaves in the environment, and what a rank makes of it."""

import socket
import subprocess
from datetime import timedelta
from types import SimpleNamespace

import psutil
import pytest

from tests.commands import srun_tasks, train, wait_until
from vitmask.distributed import ranks
from vitmask.distributed.cluster import RankAddress, find_launcher, refuse_sweep_under_launcher
from vitmask.distributed.devices import Hardware
from vitmask.errors import ConfigError

STEP = {"SLURM_STEP_NUM_TASKS": 16, "SLURM_STEP_NUM_NODES": 2}
TASK = STEP | {"SLURM_JOB_ID": 1234, "SLURM_NODELIST": "node[03-09]", "SLURM_PROCID": 9, "SLURM_LOCALID": 1}


@pytest.mark.parametrize(
    ("variables", "address"),
    [
        ({}, ("node03", 16234)),
        ({"SLURM_STEP_NODELIST": "node[05,07]", "SLURM_STEP_ID": 1}, ("node05", 17231)),
        ({"SLURM_STEP_NODELIST": "head,node[1-2]"}, ("head", 16234)),
        ({"SLURM_STEP_NODELIST": "r[2-3]n[07,09]-ib,x"}, ("r2n07-ib", 16234)),
        ({"MASTER_ADDR": "head", "MASTER_PORT": 29500}, ("head", 29500)),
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


@pytest.mark.parametrize(("rank", "awaited"), [(0, "ranks 1, 2"), (1, "rank 0 at 127.0.0.1")])
def test_a_rank_that_never_starts_is_named(rank, awaited, environment, monkeypatch, tmp_path, capfd):
    monkeypatch.setattr(ranks, "SECONDS_IN_SILENCE", 0.1)
    monkeypatch.setattr(ranks, "SECONDS_TO_ARRIVE", 0.2)
    environment(srun_tasks(3)[rank] | {"SLURM_LOCALID": 0})
    assert not train(tmp_path / "run", expect=1).exists()
    printed = capfd.readouterr().err
    assert printed.count(f"Still waiting for {awaited} to start") == 1
    assert f"Gave up waiting for {awaited} after" in printed


def test_the_store_waits_three_hours_for_a_rank_to_get_ready(tmp_path):
    store = ranks._rendezvous(RankAddress(store=tmp_path / "store"), Hardware((), 1, 1, "32"))
    assert store.underlying_store.timeout == timedelta(hours=3)


def test_a_port_in_use_is_explained(environment, tmp_path, capfd):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        environment(srun_tasks(2)[0] | {"MASTER_PORT": taken.getsockname()[1]})
        train(tmp_path / "run", expect=1)
    assert "Check MASTER_ADDR and MASTER_PORT" in capfd.readouterr().err


def test_torchruns_variables_are_refused_without_a_port(environment):
    environment({"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1"})
    with pytest.raises(ConfigError, match="MASTER_PORT"):
        find_launcher()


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
    monkeypatch.setattr(ranks, "_resolve", lambda host: own_name)
    monkeypatch.setattr(ranks, "_source_address", {"192.0.2.1": "192.0.2.2"}.get)
    monkeypatch.setattr(
        psutil, "net_if_addrs", lambda: {name: [SimpleNamespace(address=own)] for name, own in cards.items()}
    )
    assert ranks.gloo_interface(main_addresses) == interface


def test_the_route_to_loopback_starts_there():
    assert ranks._source_address("127.0.0.1") == "127.0.0.1"
