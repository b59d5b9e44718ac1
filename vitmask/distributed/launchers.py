"""What the environment says about the processes that srun or torchrun has started."""

import os
from pathlib import Path

import psutil

from vitmask.errors import ConfigError

_SHELLS = ("sh", "bash", "zsh", "fish", "ksh", "csh", "tcsh")


def step_tasks() -> int:
    """How many tasks run this command. A batch script has SLURM_NTASKS too, but only srun sets this count."""
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    return 1 if tasks == 1 or _was_typed_in_a_shell() else tasks


def tasks_per_node() -> int:
    return max(1, step_tasks() // int(os.environ.get("SLURM_STEP_NUM_NODES", 1)))


def refuse_sweep_under_launcher() -> None:
    """Each of a launcher's processes would run the whole sweep, in the same directories."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise ConfigError(
            "torchrun starts the ranks of one job, and a sweep needs fresh ones for each. Leave out torchrun "
            "and set trainer.devices, or start each job on its own and then run `vitmask compare`."
        )
    if (tasks := step_tasks()) > 1:
        raise ConfigError(
            f"srun starts the {tasks} ranks of one job, and a sweep needs fresh ones for each. Use one task "
            "and set trainer.devices, or leave out srun and add hydra/launcher=submitit_slurm."
        )


def _was_typed_in_a_shell() -> bool:
    """`srun --pty bash` counts all its tasks, but only one of them gets what is typed."""
    try:
        program, *arguments = psutil.Process(int(os.environ["SLURM_TASK_PID"])).cmdline()
    except (KeyError, ValueError, psutil.Error):
        # Lightning's rule. It comes second because a real srun inside such a job has the same name.
        return os.environ.get("SLURM_JOB_NAME") in (*_SHELLS, "interactive")
    return Path(program).name.lstrip("-") in _SHELLS and all(word.startswith("-") for word in arguments)
