"""Recognise torchrun and SLURM's srun, and read this process's rank from the variables that they set."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import psutil

from vitmask.errors import ConfigError

_SHELLS = ("sh", "bash", "zsh", "fish", "ksh", "csh", "tcsh")


@dataclass(frozen=True)
class RankAddress:
    """One process's place among a job's ranks, and where it meets the others. The default is a lone one."""

    rank: int = 0
    local_rank: int = 0
    store: tuple[str, int] | Path | None = None  # the job's key-value store: a host and port, or a file


@dataclass(frozen=True)
class Launcher:
    """torchrun or srun, which has started every rank already. submitit goes through srun."""

    name: str
    address: RankAddress
    world: int
    per_node: int


def find_launcher() -> Launcher | None:
    """The launcher that started this process, or None if starting the ranks is left to vitmask."""
    env = os.environ
    if {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"} <= env.keys():
        return _torchrun()
    if _srun_tasks() > 1:
        return _srun()
    if int(env.get("SUBMITIT_LOCAL_NTASKS", 1)) > 1:
        raise ConfigError("With submitit_local, leave tasks_per_node at 1 and set trainer.devices.")
    return None


def refuse_sweep_under_launcher() -> None:
    """Raise under torchrun or srun, where every rank would run the whole sweep in the same directories."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise ConfigError(
            "torchrun starts the ranks of one job, and a sweep needs fresh ones for each. Leave out torchrun "
            "and set trainer.devices, or start each job on its own and then run `vitmask compare`."
        )
    if (tasks := _srun_tasks()) > 1:
        raise ConfigError(
            f"srun starts the {tasks} ranks of one job, and a sweep needs fresh ones for each. Use one task "
            "and set trainer.devices, or leave out srun and add hydra/launcher=submitit_slurm."
        )


def srun_tasks_per_node() -> int:
    """How many tasks run this command on each node; 1 without srun."""
    return max(1, _srun_tasks() // int(os.environ.get("SLURM_STEP_NUM_NODES", 1)))


def _torchrun() -> Launcher:
    env = os.environ
    if "MASTER_PORT" not in env:
        raise ConfigError("RANK and MASTER_ADDR are set, but not MASTER_PORT. Give every rank the same one.")
    store, world = (env["MASTER_ADDR"], int(env["MASTER_PORT"])), int(env["WORLD_SIZE"])
    address = RankAddress(int(env["RANK"]), int(env["LOCAL_RANK"]), store)
    return Launcher("torchrun", address, world, int(env.get("LOCAL_WORLD_SIZE", world)))


def _srun() -> Launcher:
    env, tasks = os.environ, _srun_tasks()
    layout = env.get("SLURM_STEP_TASKS_PER_NODE", "")  # such as 8(x2) for eight on each of two nodes, or 2,1
    if "," in layout or tasks % int(env.get("SLURM_STEP_NUM_NODES", 1)):
        raise ConfigError(
            f"srun has spread its {tasks} tasks unevenly over the nodes. Give it --ntasks-per-node."
        )
    nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_NODELIST", "127.0.0.1")
    first_node = re.sub(r"\[(\d+).*?\]", r"\1", nodes).split(",")[0]  # node03 of node[03-09,12],other
    # Jobs on one node need different ports, and so do the steps that one job runs side by side.
    number = int(env.get("SLURM_JOB_ID", 0)) + 997 * int(env.get("SLURM_STEP_ID", 0))
    store = env.get("MASTER_ADDR") or first_node, int(env.get("MASTER_PORT") or 15000 + number % 10000)
    address = RankAddress(int(env["SLURM_PROCID"]), int(env["SLURM_LOCALID"]), store)
    return Launcher("srun", address, tasks, srun_tasks_per_node())


def _srun_tasks() -> int:
    """How many tasks run this command. A batch script has SLURM_NTASKS too, but only srun sets this count."""
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    return 1 if tasks == 1 or _is_in_interactive_shell() else tasks


def _is_in_interactive_shell() -> bool:
    """Whether this was typed into `srun --pty bash`, which counts all its tasks but gives input to one."""
    try:
        program, *arguments = psutil.Process(int(os.environ["SLURM_TASK_PID"])).cmdline()
    except (KeyError, ValueError, psutil.Error):
        # Lightning's rule. It comes second because a real srun inside such a job has the same name.
        return os.environ.get("SLURM_JOB_NAME") in (*_SHELLS, "interactive")
    return Path(program).name.lstrip("-") in _SHELLS and all(word.startswith("-") for word in arguments)
