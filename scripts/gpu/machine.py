"""What the steps run on."""

import importlib.metadata
import importlib.util
import os
import platform
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import torch
from benchmarks.measuring import DEVICE, describe_machine

ROOT = Path(__file__).parents[2]
ON_GPU = DEVICE.type == "cuda"
DTYPES = {"float32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
_MAX_JOBS = 12
_BYTES_PER_JOB = 4 * 2**30


def half_precision() -> str:
    """The one that a run would train in."""
    return "fp16" if ON_GPU and torch.cuda.get_device_capability()[0] < 8 else "bf16"


def affordable_jobs() -> int:
    by_memory = torch.cuda.get_device_properties(0).total_memory // _BYTES_PER_JOB if ON_GPU else _MAX_JOBS
    return max(1, min(_MAX_JOBS, _CORES, by_memory))


def not_installed(*modules: str) -> list[str]:
    return [name for name in modules if importlib.util.find_spec(name) is None]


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
    commit = _first_line("git", "-C", str(ROOT), "describe", "--always", "--dirty")
    return found | {"Python": platform.python_version(), "cores": str(_CORES), "vitmask": commit}


def _first_line(*command: str) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.split(
            "\n"
        )[0]
    return "unknown"
