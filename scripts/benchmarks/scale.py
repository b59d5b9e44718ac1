"""What ten times the batch, the length and the run cost, and a comparison of runs as long as ImageNet's."""

import itertools
import json
import shutil
from pathlib import Path

import torch

from benchmarks.attention import arguments, forward_and_backward
from benchmarks.measuring import (
    describe_machine,
    in_turns,
    peak_bytes,
    rows_of,
    scratch_folder,
    training_seconds,
    vitmask,
)
from vitmask.attention import masked_safe

_RECIPE_STEPS = 112_603


def attention_growth(rounds: int) -> dict[str, float]:
    shapes = {"usual": (16, 197), "batch": (160, 197), "length": (16, 1970)}
    works = {
        name: forward_and_backward(masked_safe, arguments(*shape, torch.float32))
        for name, shape in shapes.items()
    }
    times, memory = in_turns(works, rounds), {name: peak_bytes(work) for name, work in works.items()}
    ratios = {}
    for name, (batch, tokens) in shapes.items():
        print(f"{f'masked_safe, {batch}x{tokens}':28}{times[name]}{memory[name] / 1e6:9.0f} MB")
        if name != "usual":
            ratios[f"{name}_time"] = times["usual"].speed_over(times[name])
            ratios[f"{name}_memory"] = memory[name] / memory["usual"]
    return ratios


def run_growth(scratch: Path) -> dict[str, float]:
    seconds, memory = [], []
    for steps in (300, 3000):
        directory = scratch / f"steps{steps}"
        vitmask("train", "attention=masked_safe", f"trainer.max_steps={steps}", f"hydra.run.dir={directory}")
        record = json.loads((directory / "run.json").read_text())
        seconds.append(training_seconds(directory, record["config"]["data"]["batch_size"]))
        memory.append(rows_of(directory / "speed.jsonl")[-1]["speed/peak_memory_mb"])
        probes = f"probes took {record['probe_seconds'] / seconds[-1]:.1%}"
        print(f"{f'sample run, {steps:,} steps':28}{seconds[-1]:10.1f} s{memory[-1]:14.0f} MB  {probes}")
    return {"run_time": seconds[1] / seconds[0], "run_memory": memory[1] / memory[0]}


def long_comparison(real_run: Path, sweep: Path) -> None:
    """Twelve copies of a real run, whose rows repeat until they are as many as a 90-epoch run writes."""
    every = {"train/loss": 1, "val/loss": 1251, "sites": 1126, "speed/images_per_second": 10}
    for backend, seed in itertools.product(("sdpa", "reference", "masked_safe", "control"), range(3)):
        directory = sweep / f"{backend}{seed}"
        shutil.copytree(real_run, directory, ignore=shutil.ignore_patterns("checkpoints", "wandb"))
        record = json.loads((directory / "run.json").read_text())
        record["config"] |= {"seed": seed, "attention": {"name": backend}}
        (directory / "run.json").write_text(json.dumps(record | {"backend": backend}))
        for path in directory.glob("*.jsonl"):
            rows, longer = rows_of(path), []
            for key, interval in every.items():
                steps = [*range(interval, _RECIPE_STEPS, interval), _RECIPE_STEPS]
                repeated = itertools.cycle(row for row in rows if key in row)
                longer += [row | {"step": step} for step, row in zip(steps, repeated, strict=False)]
            path.write_text(
                "".join(f"{json.dumps(row)}\n" for row in sorted(longer, key=lambda r: r["step"]))
            )
    seconds, report = vitmask("compare", sweep), (sweep / "report.html").stat().st_size
    print(f"{f'compare 12 x {_RECIPE_STEPS:,} steps':28}{seconds:10.1f} s{report / 1e6:14.1f} MB of report")


def scale(rounds: int = 3) -> dict[str, float]:
    print(f"{describe_machine()}\nFloat32; forward and backward are medians of {rounds} rounds\n")
    with scratch_folder() as scratch:
        ratios = attention_growth(rounds) | run_growth(scratch)
        long_comparison(scratch / "steps3000", scratch / "sweep")
    print()
    for name, work in {"batch": 10, "length": 100, "run": 10}.items():
        time, memory = ratios[f"{name}_time"], ratios[f"{name}_memory"]
        print(f"10x the {name}: {work}x the work, {time:.1f}x the time, {memory:.1f}x the memory")
    return ratios
