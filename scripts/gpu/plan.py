"""The steps of `make gpu` in their order, and the machine that they run on."""

import importlib.metadata
import importlib.util
import platform
import subprocess
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch
from benchmarks.measuring import CHECKOUT, CORES, ON_GPU, describe_machine

from gpu import checks, speed
from gpu.model import half_precision
from gpu.steps import Step

FIRST_BACKENDS = ["sdpa", "masked_safe"]
_COMPILES_MUCH = 6  # the weight of such a step
_PARTS = 8  # in which the kernels of the check of every option are compiled
_WAYS = {" compiled": (True, 1), " on 2 ranks": (False, 2), " compiled on 2 ranks": (True, 2)}
_TRAINER = (
    "hydra",
    "lightning",
    "timm",
    "torchvision",
    "pydantic",
    "rich",
    "psutil",
    "filelock",
    "simplejpeg",
)
_MAX_JOBS, _BYTES_PER_JOB = 12, 4 * 2**30


class Phase(NamedTuple):
    """Steps that share a stretch of the time."""

    steps: list[Step]
    minutes: int  # its share of the time; what it leaves goes to the next
    is_timed: bool = False  # its steps have the machine to themselves


def phases(backends: list[str], only: list[str], *, everything: bool) -> list[Phase]:
    """The most telling steps, and then with `everything` the rest, of which `only` may choose some.

    Each half compiles side by side, since that takes longest, and then times what it has compiled.
    """

    def chosen(steps: list[Step]) -> list[Step]:
        return [step for step in steps if not only or any(text in step.name for text in only)]

    leading = [backend for backend in backends if backend in FIRST_BACKENDS or not everything]
    first, first_timed = chosen(_first_steps(leading)), chosen(_first_timed_steps())
    rest = chosen(_first_steps([name for name in backends if name not in leading]) + _later_steps(backends))
    rest, timed = (rest, chosen(_later_timed_steps())) if everything else ([], [])
    warm_ups = _warm_ups(timed)
    if any(step.name == "check every option of masked_safe" for step in rest):
        work = partial(checks.compile_for_check, parts=_PARTS)
        parts = range(_PARTS if ON_GPU else 1)
        warm_ups += [
            Step(f"compile for check, part {n + 1}", partial(work, n), 2, is_reported=False) for n in parts
        ]
    plan = [
        Phase(first + _warm_ups(first_timed), 4),
        Phase(first_timed, 1, is_timed=True),
        Phase(warm_ups, 7),
        Phase(timed, 3, is_timed=True),
        Phase(sorted(rest, key=lambda step: -step.weight), 15),
    ]
    return [phase for phase in plan if phase.steps]


def _first_steps(backends: list[str]) -> list[Step]:
    """The real command, and then what needs torch alone, at the command's shapes and so with its kernels."""
    real = [
        Step(
            f"vitmask train {name}", partial(checks.vitmask_train, name), _COMPILES_MUCH, _lacking(*_TRAINER)
        )
        for name in backends
        if name in FIRST_BACKENDS
    ]
    kinds = {"probes": checks.probes, "train": checks.train, "check": checks.check}
    return real + [
        Step(f"{kind} {name}", partial(work, name), 2) for kind, work in kinds.items() for name in backends
    ]


def _first_timed_steps() -> list[Step]:
    skip = _lacking("triton") if half_precision() == "bf16" else "The Triton kernel needs sm_80 or newer."
    host = Step("speed of the host", speed.on_the_host, skip=skip)
    return [*_speed_steps("bf16"), host]


def _speed_steps(dtype: str) -> list[Step]:
    return [
        Step(f"speed {dtype} {mask}", partial(speed.against_fused, dtype, mask)) for mask in speed.TARGETS
    ]


def _later_timed_steps() -> list[Step]:
    tiles = [
        Step(f"tiles {kernel} {tokens}", partial(speed.tile_sizes, kernel, tokens))
        for kernel in ("forward", "query_gradient", "key_gradient")
        for tokens in speed.TILED_TOKENS
    ]
    return [*_speed_steps("fp16"), *_speed_steps("float32"), *tiles]


def _warm_ups(timed: list[Step]) -> list[Step]:
    """Steps that only fill Triton's cache. One is enough for a rehearsal."""
    return [
        Step(f"compile for {step.name}", partial(step.work, timed=False), 2, step.skip, is_reported=False)  # type: ignore[call-arg]
        for step in (timed if ON_GPU else timed[:1])
    ]


def _later_steps(backends: list[str]) -> list[Step]:
    steps = [
        Step(
            "vitmask train -m",
            checks.vitmask_sweep,
            _COMPILES_MUCH,
            _lacking(*_TRAINER, "scipy", "matplotlib"),
        )
    ]
    for name in backends:
        weight = 1 if name in ("sdpa", "reference", "reference_upcast") else _COMPILES_MUCH
        steps.append(Step(f"check every option of {name}", partial(checks.check_every_option, name), weight))
    for way, (compiled, ranks) in _WAYS.items():
        for name in backends:
            if name == "masked_safe" or (name, ranks) == ("sdpa", 1):
                work, weight = partial(checks.train, name, compiled, ranks), _COMPILES_MUCH if compiled else 2
                steps.append(Step(f"train {name}{way}", work, weight, _lacking(ranks=ranks)))
        command, skip = (
            partial(checks.vitmask_train, "masked_safe", compiled, ranks),
            _lacking(*_TRAINER, ranks=ranks),
        )
        steps.append(Step(f"vitmask train{way}", command, _COMPILES_MUCH, skip))
    for path in sorted(CHECKOUT.glob("tests/*/test_*.py")):
        if "pytest.mark.gpu" in path.read_text():
            skip = _lacking("pytest", *(() if path.parent.name == "attention" else (*_TRAINER, "wandb")))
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
