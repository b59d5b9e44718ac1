"""The benchmarks' instruments: time, peak memory, the machine, and `vitmask` run as a command."""

import gc
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import torch

from vitmask.distributed._compat import cpu_has_bf16

CHECKOUT = Path(__file__).resolve().parents[2]
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DTYPES = {"float32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
Work = Callable[[], object]
Clock = Callable[[], float]
_MIN_TURN_SECONDS = 0.05


@dataclass(frozen=True)
class Timing:
    """The seconds that one contestant took in each round."""

    seconds: list[float]

    @property
    def median(self) -> float:
        return median(self.seconds)

    @property
    def spread(self) -> str:
        """Half the interquartile range."""
        low, _, high = quantiles(self.seconds * 2, method="inclusive")
        return f"±{(high - low) / 2 / self.median:>3.0%}"

    def speed_over(self, peer: "Timing") -> float:
        return median(theirs / ours for ours, theirs in zip(self.seconds, peer.seconds, strict=True))

    def rate(self, items: int) -> str:
        per_second = items / self.median
        return f"{per_second:,.{0 if per_second > 100 else 2}f} {self.spread}"

    def __str__(self) -> str:
        return f"{self.median * 1e3:9.2f} ms {self.spread}"


def in_turns(
    contestants: Mapping[str, Work], rounds: int, clock: Clock = time.perf_counter
) -> dict[str, Timing]:
    """Time the contestants in turns, so that a machine's drift falls on all of them alike."""
    for work in contestants.values():
        work()  # compiles kernels and fills caches
    repeats = {
        name: max(1, round(_MIN_TURN_SECONDS / _seconds(work, 1, clock)))
        for name, work in contestants.items()
    }
    seconds: dict[str, list[float]] = {name: [] for name in contestants}
    for number in range(rounds):
        for name in list(contestants)[:: -1 if number % 2 else 1]:
            seconds[name].append(_seconds(contestants[name], repeats[name], clock))
    return {name: Timing(values) for name, values in seconds.items()}


def _seconds(work: Work, repeats: int, clock: Clock) -> float:
    synchronise = torch.cuda.synchronize if ON_GPU else lambda: None
    synchronise()
    begun = clock()
    for _ in range(repeats):
        work()
    synchronise()
    return (clock() - begun) / repeats


def peak_bytes(work: Work) -> int:
    """The most that torch holds during `work`, beyond what it held before."""
    gc.collect()  # or earlier garbage, freed during `work`, would count in its favour
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces every start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def product_rate(dtype: torch.dtype) -> float:
    """Operations per second in one large matrix product, which is the most that the device can do."""
    if not ON_GPU and not cpu_has_bf16():
        dtype = torch.float32  # torch's emulated bf16 product is a hundred times slower than the hardware
    size = 8192 if ON_GPU else 2048
    matrix = torch.randn(size, size, device=DEVICE, dtype=dtype)
    return 2 * size**3 / min(in_turns({"product": lambda: matrix @ matrix}, 7)["product"].seconds)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder, which is also vitmask's cache, so that no index stays in the user's."""
    with tempfile.TemporaryDirectory(prefix="vitmask-benchmark-") as folder:
        os.environ["VITMASK_CACHE"] = f"{folder}/cache"
        yield Path(folder)


def describe_machine(device: str = DEVICE.type) -> str:
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    bf16 = "native bf16" if cpu_has_bf16() else "no native bf16"
    processor = name[1] if name else platform.machine()
    return f"{processor}, {bf16}, {torch.get_num_threads()} thread(s), torch {torch.__version__}"


@contextmanager
def started(*arguments: object, checkout: Path = CHECKOUT) -> Iterator[subprocess.Popen[bytes]]:
    """The command, run as a user runs it. The block ends when it has, and a failure ends the benchmark."""
    env = os.environ | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    env |= {"PYTHONPATH": str(checkout.absolute()), "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-m", "vitmask", *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as output:
        with subprocess.Popen(command, cwd=checkout, env=env, stdout=output, stderr=output) as process:
            yield process
        if process.returncode:
            output.seek(0)
            sys.exit(output.read())


def vitmask(*arguments: object, checkout: Path = CHECKOUT) -> float:
    """Run the command. Returns the seconds that it took."""
    begun = time.perf_counter()
    with started(*arguments, checkout=checkout):
        pass
    return time.perf_counter() - begun


def rows_of(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def training_seconds(directory: Path, batch_size: int) -> float:
    """A run's time in steps, loading, logging and probes; not in start-up, checkpoints or validation."""
    rows = rows_of(directory / "speed.jsonl")
    starts = [0, *(row["step"] for row in rows[:-1])]
    return sum(
        (row["step"] - start) * batch_size / row["speed/images_per_second"]
        for start, row in zip(starts, rows, strict=True)
    )
