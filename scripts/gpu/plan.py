"""The steps of `make gpu` in three phases, and the machine that they run on."""

import importlib.metadata
import importlib.util
import platform
import subprocess
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch
from benchmarks.measuring import CHECKOUT, CORES, DTYPES, ON_GPU, describe_machine

from gpu import checks, speed
from gpu.steps import Step

_COMPILES_MUCH = 6  # the weight of such a step
_PARTS = 8  # in which the kernels of `check` are compiled
_WAYS = {"": (False, 1), " compiled": (True, 1), " on 2 ranks": (False, 2), " compiled on 2 ranks": (True, 2)}
_TRAINER = ("hydra", "lightning", "timm", "pydantic", "rich", "wandb")
_MAX_JOBS, _BYTES_PER_JOB = 12, 4 * 2**30


class Phase(NamedTuple):
    """Steps that share a stretch of the time."""

    steps: list[Step]
    ends_at: float  # as a share of the whole time; what it leaves goes to the next
    is_timed: bool = False  # its steps have the machine to themselves
    is_reported: bool = True


def phases(backends: list[str], only: list[str]) -> list[Phase]:
    """Compile side by side, since that takes longest; time the kernels; and run the rest side by side."""

    def chosen(steps: list[Step]) -> list[Step]:
        return [step for step in steps if not only or any(text in step.name for text in only)]

    timed = chosen(_timed_steps())
    untimed = sorted(chosen(_untimed_steps(backends)), key=lambda step: -step.weight)
    warm_ups = [Step(f"compile for {step.name}", partial(step.work, timed=False)) for step in timed]  # type: ignore[call-arg]
    if any(step.name == "check masked_safe" for step in untimed):
        warm_ups += [
            Step(f"compile for check, part {part + 1}", partial(checks.compile_for_check, part, _PARTS), 2)
            for part in range(_PARTS)
        ]
    timing_ends_at = 0.5 if untimed else 1.0
    return [
        Phase(warm_ups if ON_GPU else warm_ups[:1] + warm_ups[-1:], timing_ends_at / 2, is_reported=False),
        Phase(timed, timing_ends_at, is_timed=True),
        Phase(untimed, 1.0),
    ]


def _timed_steps() -> list[Step]:
    return [
        *(
            Step(f"speed {dtype} {mask}", partial(speed.against_fused, dtype, mask))
            for dtype in sorted(DTYPES, key=lambda name: name == "float32")
            for mask in speed.TARGETS
        ),
        *(
            Step(f"tiles {kernel} {tokens}", partial(speed.tile_sizes, kernel, tokens))
            for kernel in ("forward", "query_gradient", "key_gradient")
            for tokens in speed.TILED_TOKENS
        ),
    ]


def _untimed_steps(backends: list[str]) -> list[Step]:
    steps = []
    for backend in backends:
        weight = 1 if backend in ("sdpa", "reference", "reference_upcast") else _COMPILES_MUCH
        steps.append(Step(f"check {backend}", partial(checks.check, backend), weight))
        steps.append(Step(f"probes {backend}", partial(checks.probes, backend), min(weight, 2)))
        for way, (compiled, ranks) in _WAYS.items():
            if not way or backend == "masked_safe" or (backend, ranks) == ("sdpa", 1):
                work = partial(checks.train, backend, compiled, ranks)
                weight = _COMPILES_MUCH if compiled else 2
                steps.append(Step(f"train {backend}{way}", work, weight, _lacking(ranks=ranks)))
    for way, (compiled, ranks) in _WAYS.items():
        work = partial(checks.vitmask_train, compiled, ranks)
        steps.append(Step(f"vitmask train{way}", work, _COMPILES_MUCH, _lacking(*_TRAINER, ranks=ranks)))
    for path in sorted(CHECKOUT.glob("tests/*/test_*.py")):
        if "pytest.mark.gpu" in path.read_text():
            skip = _lacking("pytest", *(() if path.parent.name == "attention" else _TRAINER))
            name = f"tests {path.parent.name}/{path.name}"
            steps.append(Step(name, partial(checks.gpu_tests, path), _COMPILES_MUCH, skip))
    return steps


def _lacking(*modules: str, ranks: int = 1) -> str | None:
    """What this machine lacks for a step with these needs."""
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        return f"It needs {', '.join(missing)}: pip install '.[dev]'"
    return "There is only one GPU." if ON_GPU and torch.cuda.device_count() < ranks else None


def affordable_jobs() -> int:
    by_memory = torch.cuda.get_device_properties(0).total_memory // _BYTES_PER_JOB if ON_GPU else _MAX_JOBS
    return max(1, min(_MAX_JOBS, CORES, by_memory))


def describe() -> dict[str, str]:
    if ON_GPU:
        gpu = torch.cuda.get_device_properties(0)
        size = f"sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
        found = {
            "GPU": f"{torch.cuda.device_count()} x {gpu.name} ({size})",
            "driver": _first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"),
            "CUDA": str(torch.version.cuda),
            "torch": str(torch.__version__),
        }
    else:
        found = {"GPU": "none (a rehearsal at tiny sizes)", "CPU": describe_machine()}
    for package in ("triton", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13", "timm", "lightning"):
        with suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    commit = _first_line("git", "-C", str(CHECKOUT), "describe", "--always", "--dirty")
    return found | {"Python": platform.python_version(), "cores": str(CORES), "vitmask": commit}


def _first_line(*command: str) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        output = subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True, timeout=10)
        return output.split("\n")[0]
    return "unknown"
