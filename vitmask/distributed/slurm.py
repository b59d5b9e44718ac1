"""What SLURM's environment says about the tasks that srun has started."""

import os
from pathlib import Path

import psutil

_SHELLS = ("sh", "bash", "zsh", "fish", "ksh", "csh", "tcsh")


def step_tasks() -> int:
    """How many tasks run this command. A batch script has SLURM_NTASKS too, but only srun sets this count."""
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    return 1 if tasks == 1 or _was_typed_in_a_shell() else tasks


def tasks_per_node() -> int:
    return max(1, step_tasks() // int(os.environ.get("SLURM_STEP_NUM_NODES", 1)))


def _was_typed_in_a_shell() -> bool:
    """`srun --pty bash` counts all its tasks, but only one of them gets what is typed."""
    try:
        program, *arguments = psutil.Process(int(os.environ["SLURM_TASK_PID"])).cmdline()
    except (KeyError, ValueError, psutil.Error):
        # Lightning's rule. It comes second because a real srun inside such a job has the same name.
        return os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive")
    return Path(program).name.lstrip("-") in _SHELLS and all(word.startswith("-") for word in arguments)
