"""Recognise ranks that torchrun or srun has started, from the environment."""

import os

from vitmask.distributed.devices import Launcher, RankAddress
from vitmask.errors import ConfigError


def find_launcher() -> Launcher | None:
    env = os.environ
    if {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"} <= env.keys():
        address, world = (
            RankAddress(int(env["RANK"]), int(env["LOCAL_RANK"]), "env://"),
            int(env["WORLD_SIZE"]),
        )
        return Launcher("torchrun", address, world, int(env.get("LOCAL_WORLD_SIZE", world)))
    # A batch script has SLURM_NTASKS too, but only srun sets the step's count.
    if (world := int(env.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        from lightning.pytorch.plugins.environments import SLURMEnvironment

        slurm = SLURMEnvironment()
        address = RankAddress(
            slurm.global_rank(), slurm.local_rank(), f"tcp://{slurm.main_address}:{slurm.main_port}"
        )
        return Launcher("srun", address, world, world // int(env["SLURM_STEP_NUM_NODES"]))
    if int(env.get("SUBMITIT_LOCAL_NTASKS", 1)) > 1:
        raise ConfigError("With submitit_local, leave tasks_per_node at 1 and set trainer.devices.")
    return None
