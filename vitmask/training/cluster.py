"""Recognise ranks that torchrun or srun has started, from the environment."""

import os

from vitmask.distributed.devices import Launcher, RankAddress
from vitmask.distributed.launchers import step_tasks, tasks_per_node
from vitmask.errors import ConfigError


def find_launcher() -> Launcher | None:
    env = os.environ
    if {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"} <= env.keys():
        address, world = (
            RankAddress(int(env["RANK"]), int(env["LOCAL_RANK"]), "env://"),
            int(env["WORLD_SIZE"]),
        )
        return Launcher("torchrun", address, world, int(env.get("LOCAL_WORLD_SIZE", world)))
    if step_tasks() > 1:
        return _srun()
    if int(env.get("SUBMITIT_LOCAL_NTASKS", 1)) > 1:
        raise ConfigError("With submitit_local, leave tasks_per_node at 1 and set trainer.devices.")
    return None


def _srun() -> Launcher:
    from lightning.pytorch.plugins.environments import SLURMEnvironment

    env = os.environ
    # Such as 8(x2) for eight on each of two nodes, or 2,1.
    layout = env.get("SLURM_STEP_TASKS_PER_NODE", "")
    if "," in layout or step_tasks() % int(env.get("SLURM_STEP_NUM_NODES", 1)):
        raise ConfigError(
            f"srun has spread its {step_tasks()} tasks unevenly over the nodes. Give it --ntasks-per-node."
        )
    nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_NODELIST", "127.0.0.1")
    host = env.get("MASTER_ADDR") or SLURMEnvironment.resolve_root_node_address(nodes)
    # Jobs on one node need different ports, and so do the steps that one job runs side by side.
    number = int(env.get("SLURM_JOB_ID", 0)) + 997 * int(env.get("SLURM_STEP_ID", 0))
    port = env.get("MASTER_PORT") or 15000 + number % 10000
    address = RankAddress(int(env["SLURM_PROCID"]), int(env["SLURM_LOCALID"]), f"tcp://{host}:{port}")
    return Launcher("srun", address, step_tasks(), tasks_per_node())
