"""What each way of starting ranks leaves in the environment, and what a rank makes of it."""

import os

import pytest

from vitmask.distributed import cores

SRUN = {"SLURM_STEP_NUM_TASKS": 16, "SLURM_STEP_NUM_NODES": 2, "SLURM_CPUS_ON_NODE": 96}
ONE_TASK_PER_NODE = SRUN | {"SLURM_STEP_NUM_TASKS": 2, "SLURM_CPUS_PER_TASK": 96}


@pytest.fixture
def environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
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
