"""The time to an answer from a small ViT: start-up, a step and a sweep, each beside another checkout."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
from PIL import Image

from benchmarks.data import link_dataset, photo_files
from benchmarks.measuring import (
    CHECKOUT,
    Timing,
    describe_machine,
    product_rate,
    rows_of,
    scratch_folder,
    started,
    vitmask,
)

_SWEEP = ["train", "-m", "attention=sdpa,reference,masked_safe,control", "seed=0,1,2"]
_ONLY_STEPS = ["trainer.limit_val_batches=0", "trainer.accelerator=cpu"]
_65_TOKENS = "model.class_token=true model.global_pool=token model.mlp_ratio=2 data.batch_size=125"
_CIFAR = f"{_65_TOKENS} model.patch_size=4 augment.pad=2 augment.flip=0.5"
_MODELS = {  # the side of its generated images, and its overrides
    "sample": (None, ""),
    "width_64": (32, _CIFAR),
    "width_128": (32, f"{_CIFAR} model.embed_dim=128"),
    "randaugment_64px": (64, f"{_65_TOKENS} model.patch_size=8 augment=standard"),
}
_STEPS, _IMAGES = 50, 1250  # so that the later steps meet each image again, as all epochs but the first do


def _in_turns(measure: Callable[[Path], float], checkouts: list[Path], rounds: int) -> list[Timing]:
    contestants = [(checkout, Timing([])) for checkout in checkouts]
    for number in range(rounds):
        for checkout, timing in contestants[:: -1 if number % 2 else 1]:  # a shared machine's speed drifts
            timing.seconds.append(measure(checkout))
    return [timing for _, timing in contestants]


def startup(rounds: int = 5, peer: Path = CHECKOUT) -> dict[str, float]:
    """From the command of the default run to the first step in its log."""

    def seconds(checkout: Path) -> float:
        with scratch_folder() as folder:
            log, begun = folder / "run" / "metrics.jsonl", time.perf_counter()
            options = "trainer.max_steps=1", *_ONLY_STEPS, f"hydra.run.dir={log.parent}"
            with started("train", *options, checkout=checkout) as process:
                while process.poll() is None and not (log.exists() and log.stat().st_size):
                    time.sleep(0.01)
                return time.perf_counter() - begun

    print(describe_machine())
    _in_turns(seconds, [CHECKOUT, peer], 1)  # writes the bytecode, and fills the page cache
    ours, theirs = _in_turns(seconds, [CHECKOUT, peer], rounds)
    print(f"To the first step: {ours.median:.2f} s {ours.spread}, and {theirs.median:.2f} s in {peer}")
    return {"startup": ours.speed_over(theirs)}


def step(rounds: int = 1, peer: Path = CHECKOUT, attention: str = "sdpa") -> dict[str, float]:
    """Whole steps of `vitmask train` on a CPU, with loading and logging."""
    rate, ratios = product_rate(torch.float32), dict[str, float]()
    print(
        f"{describe_machine('cpu')}\n{attention}; one large matrix product reaches {rate / 1e9:.0f} GFLOP/s\n"
    )
    print(
        f"{'':18}{'ms a step':>12}{'in the peer':>12}{'speed':>8}{'share of that rate':>20}{'for data':>12}"
    )
    for name, (side, overrides) in _MODELS.items():
        with scratch_folder() as folder:
            data = (
                ["data=folder", f"data.root={_images(folder, side)}", f"data.image_size={side}"]
                if side
                else []
            )
            runs = _Runs(folder, [*data, *overrides.split(), f"attention={attention}"])
            ours, theirs = _in_turns(runs.step_seconds, [CHECKOUT, peer], rounds)
            ratios |= {name: ours.speed_over(theirs), f"{name}_share": runs.flops / ours.median / rate}
        waits = f"{runs.waiting[CHECKOUT]:.0%} ({runs.waiting[peer]:.0%})"
        print(
            f"{name:18}{ours.median * 1e3:12.1f}{theirs.median * 1e3:12.1f}{ratios[name]:7.2f}x"
            f"{ratios[f'{name}_share']:20.0%}{waits:>12}"
        )
    return ratios


class _Runs:
    """Short runs of one model. It notes a step's operations, and the share that each checkout waits."""

    def __init__(self, folder: Path, overrides: list[str]) -> None:
        self.folder, self.overrides, self.count = folder, overrides, 0
        self.flops, self.waiting = 0, dict[Path, float]()

    def step_seconds(self, checkout: Path) -> float:
        self.count += 1
        run = self.folder / f"run{self.count}"
        options = f"trainer.max_steps={_STEPS}", *_ONLY_STEPS, "logger=none", f"hydra.run.dir={run}"
        vitmask("train", *self.overrides, *options, checkout=checkout)
        record, rows = json.loads((run / "run.json").read_text()), rows_of(run / "speed.jsonl")[1:]
        batch = record["config"]["data"]["batch_size"]
        if checkout == CHECKOUT:
            self.flops = 3 * batch * record["flops"]  # the backward pass counts twice
        self.waiting[checkout] = median(row["speed/data_wait_share"] for row in rows)
        return batch / median(row["speed/images_per_second"] for row in rows)


def _images(folder: Path, side: int) -> Path:
    files, _ = photo_files(None, folder)
    for file in files:
        Image.open(file).resize((side, side)).save(file)
    return link_dataset(files, folder / "data", _IMAGES)


def sweep(rounds: int = 1, peer: Path | None = None) -> dict[str, float]:
    """A sweep of 12 runs as it is typed, up to its report: against `peer`, or against its jobs in turn."""
    rival = peer or Path("in turn")

    def seconds(checkout: Path) -> float:
        with scratch_folder() as folder:
            command = *_SWEEP, f"hydra.sweep.dir={folder / 'sweep'}"
            if checkout is rival and not peer:
                return vitmask(*command, "sweep.parallel=1")
            return vitmask(*command, checkout=checkout)

    print(describe_machine())
    ours, theirs = _in_turns(seconds, [CHECKOUT, rival], rounds)
    print(
        f"12 runs: {ours.median:.0f} s, and {theirs.median:.0f} s ({rival}): {ours.speed_over(theirs):.2f}x"
    )
    return {"sweep": ours.speed_over(theirs)}
