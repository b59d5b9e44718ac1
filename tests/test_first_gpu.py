"""`make gpu`, rehearsed on the CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

SCRIPTS = Path(__file__).parents[1] / "scripts"
NOT_WITH_TORCH = [
    "numpy",
    "scipy",
    "PIL",
    "yaml",
    "rich",
    "psutil",
    "pydantic",
    "timm",
    "torchvision",
    "lightning",
    "hydra",
    "wandb",
    "pytest",
]

MISBEHAVING = """
import json, os, subprocess, sys, time
from functools import partial
from pathlib import Path
from gpu.steps import Row, Step, run_steps

def misbehave(how, folder):
    yield Row("pass", "before")
    if how == "raise":
        raise ValueError("a | b")
    if how == "crash":
        os.abort()
    if how == "hang":
        with open(folder / "children", "a") as file:
            print(subprocess.Popen(["sleep", "600"]).pid, file=file)
    if how == "hang" or (how == "slow at first" and not (folder / "cache").exists()):
        (folder / ("cache" if how != "hang" else "hung")).touch()
        time.sleep(600)

if __name__ == "__main__":
    names = ["slow at first", "hang", "raise", "crash", "fine"]
    steps = [Step(how, partial(misbehave, how, Path(sys.argv[1]))) for how in names]
    results = run_steps(steps, 2, time.monotonic() + 8)
    print(json.dumps({r.step: ([row.status for row in r.rows], r.log) for r in results}))
"""


def python(*arguments, path=(), **environment):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))} | environment
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)


def rehearse(folder, *arguments, **options):
    """The exit code, the table, and each row's status."""
    done = python(SCRIPTS / "first_gpu.py", "--cpu", "--out", folder / "gpu.json", *arguments, **options)
    assert (folder / "gpu.json").exists(), done.stderr
    steps = json.loads((folder / "gpu.json").read_text())["steps"]
    return (
        done.returncode,
        done.stdout,
        {row["name"]: row["status"] for step in steps for row in step["rows"]},
    )


def test_it_goes_on_after_an_error_a_crash_and_a_hang(tmp_path):
    (tmp_path / "misbehaving.py").write_text(MISBEHAVING)
    done = python(tmp_path / "misbehaving.py", tmp_path, path=[SCRIPTS])
    results = json.loads(done.stdout)
    assert {name: statuses for name, (statuses, _) in results.items()} == {
        "raise": ["pass", "FAIL"],
        "crash": ["pass", "CRASH"],
        "hang": ["pass", "TIMEOUT"],
        "slow at first": ["pass"],
        "fine": ["pass"],
    }
    assert "in misbehave" in results["crash"][1]
    for child in map(int, (tmp_path / "children").read_text().split()):
        assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_each_kind_of_step_with_torch_alone(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({NOT_WITH_TORCH}))"
    )
    expected = {
        "check every option of sdpa": "warn",
        "probes masked_safe": "pass",
        "speed bf16 padded 17": "pass",
        "tiles forward 17": "skipped",
        "train sdpa compiled": "pass",
        "train masked_safe on 2 ranks": "pass",
        "vitmask train compiled on 2 ranks": "skipped",
        "tests attention/test_triton.py": "skipped",
    }
    only = [name.removesuffix(" 17") for name in expected]
    code, table, statuses = rehearse(tmp_path, "--only", *only, path=[tmp_path], VITMASK_KERNEL="portable")
    assert statuses == expected, table
    assert code == 0
    assert "OK: 1 warn, 4 pass, 3 skipped" in table
    assert all(f"| {name} " in table for name in statuses)


@pytest.mark.slow
def test_the_whole_flow(tmp_path):
    code, table, statuses = rehearse(tmp_path, "--all")
    assert code == 0, table
    for backend in {path.stem for path in (SCRIPTS.parent / "configs/attention").iterdir()} - {
        "control",
        "custom",
        "stock",
    }:
        kinds = "check", "check every option of", "probes", "train"
        assert {statuses[f"{kind} {backend}"] for kind in kinds} <= {"pass", "warn"}
    assert [status for name, status in statuses.items() if name.startswith("vitmask train")] == ["pass"] * 6
    assert sum(name.startswith("speed") for name in statuses) == 10


def test_the_real_command_comes_first_and_the_rest_waits_to_be_asked_for():
    from gpu.plan import FIRST_BACKENDS, phases

    def names(**options):
        plan = phases(FIRST_BACKENDS, [], **options)
        return [step.name for phase in plan for step in phase.steps if step.is_reported]

    kinds = "vitmask train", "probes", "train", "check"
    speeds = "bf16 plain", "bf16 padded", "bf16 bias", "of the host"
    first = [f"{kind} {name}" for kind in kinds for name in ("sdpa", "masked_safe")]
    assert names(everything=False) == [*first, *(f"speed {name}" for name in speeds)]
    assert names(everything=True)[:12] == names(everything=False)


# The first steps at a GPU's sizes. Triton is asked for each kernel, and the portable one computes.
COUNTING = """
import torch
from benchmarks import host, measuring
measuring.ON_GPU, torch.cuda.get_device_capability = True, lambda: (9, 0)
from gpu import checks, model, speed
from vitmask.attention.backends.masked_safe import dispatch, portable
from vitmask.attention.backends.masked_safe.triton import launch

def both(name):
    return lambda *given: getattr(launch, name)(*given) and getattr(portable, name)(*given)

class Kernel:
    name, refusal, forward, backward = "triton", launch.refusal, both("forward"), both("backward")

compiled, self_test = set(), dispatch.self_test
checks.ON_GPU, checks._STEPS, model.BATCH, speed._BATCHES = False, 1, 2, dict.fromkeys(speed._BATCHES, 2)
with host.idle_gpu(lambda kernel, key, *_: compiled.add((kernel.__name__, key)) or host.IdleKernel()):
    dispatch.self_test = self_test
    dispatch._fast_kernels = lambda _, dtype: ([] if dtype == torch.float64 else [Kernel], None)
    for step in (checks.train, checks.probes, checks.check):
        list(step("masked_safe"))
        print(len(compiled))
    for mask in speed.TARGETS:
        list(speed.against_fused("bf16", mask, timed=False))
    print(len(compiled))
"""


@pytest.mark.slow
def test_the_first_steps_compile_few_kernels():
    done = python("-c", COUNTING, path=[SCRIPTS, SCRIPTS.parent])
    assert list(map(int, done.stdout.split())) == [3, 9, 9, 35], done.stderr


@pytest.mark.slow
def test_a_fast_kernel_that_cannot_start_fails_with_the_reason(tmp_path):
    code, table, statuses = rehearse(tmp_path, "--only", "speed float32 plain", CC="false")
    assert (code, statuses) == (1, {"speed float32 plain 17": "FAIL"})
    assert "did not build" in table


def test_a_run_that_is_out_of_time_fails_and_still_reports(tmp_path):
    code, table, statuses = rehearse(tmp_path, "--minutes", "0.001")
    assert code == 1
    assert table.lstrip().startswith("NOT OK")
    assert set(statuses.values()) == {"TIMEOUT"}


def test_without_a_gpu_it_says_so(tmp_path):
    done = python(SCRIPTS / "first_gpu.py", "--out", tmp_path / "gpu.json", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 2
    assert "sees no CUDA device" in done.stderr
