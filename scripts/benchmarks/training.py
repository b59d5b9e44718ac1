"""Training's speed: ViT-S/16 against bare timm loops, and what `watch` adds."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.data import link_dataset, photo_files
from benchmarks.measuring import (
    CORES,
    DEVICE,
    ON_GPU,
    Timing,
    describe_machine,
    in_turns,
    product_rate,
    scratch_folder,
    training_seconds,
    vitmask,
)
from vitmask import swap_attention, watch
from vitmask.attention import masked_safe
from vitmask.distributed._compat import cpu_has_bf16

_BATCH, _STEPS, _WORKERS = (256, 100, min(12, CORES)) if ON_GPU else (8, 20, 0)
# Where bf16 is emulated, its products take ten times as long and hide everything else.
_DTYPE = torch.bfloat16 if ON_GPU or cpu_has_bf16() else torch.float32
_MICRO = {"img_size": 28, "patch_size": 7, "embed_dim": 64, "depth": 4, "num_heads": 4}


def train(rounds: int = 9, images: Path | None = None, emulated_bf16: bool = False) -> dict[str, float]:
    """ViT-S/16 at 224 px: one step, and a whole `vitmask train`."""
    batch, dtype = (1, torch.bfloat16) if emulated_bf16 else (_BATCH, _DTYPE)
    print(f"{describe_machine()}\nViT-S/16 in {str(dtype).removeprefix('torch.')}, batch {batch}; medians")
    step = one_step(rounds, batch, dtype)
    return step if emulated_bf16 else step | whole_run(max(1, rounds // 3), images)


def stock_model(fused: bool = True, classes: int = 1000) -> nn.Module:
    model = timm.create_model("vit_small_patch16_224", num_classes=classes)
    for block in model.blocks:  # type: ignore[union-attr]
        block.attn.fused_attn = fused
    return model.to(DEVICE)


def stepper(
    model: nn.Module, dtype: torch.dtype, fused: bool | None = None
) -> Callable[[Tensor, Tensor], None]:
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)

    def step(images: Tensor, labels: Tensor) -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=dtype is torch.bfloat16):
            loss = F.cross_entropy(model(images), labels, label_smoothing=0.1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def one_step(rounds: int, batch: int, dtype: torch.dtype) -> dict[str, float]:
    images = torch.randn(batch, 3, 224, 224, device=DEVICE)
    labels = torch.randint(1000, (batch,), device=DEVICE)
    steps = {
        "masked_safe, fused AdamW": stepper(swap_attention(stock_model(), masked_safe), dtype, fused=True),
        "timm": stepper(stock_model(), dtype),
        "timm, unfused attention": stepper(stock_model(fused=False), dtype),
    }
    with FlopCounterMode(display=False) as counter:
        stock_model(fused=False)(images[:1]).sum().backward()
    operations, rate = counter.get_total_flops() * batch, product_rate(dtype)
    times = in_turns({name: partial(step, images, labels) for name, step in steps.items()}, rounds)
    print(f"\n{f'One step, {rounds} rounds':28}{'images/s':>14}{'share of product rate':>24}")
    for name, timing in times.items():
        print(f"{name:28}{timing.rate(batch):>14}{operations / timing.median / rate:>24.0%}")
    ours, fused, unfused = times.values()
    print(f"{ours.speed_over(fused):.2f}x timm, {ours.speed_over(unfused):.2f}x timm unfused")
    return {
        "step": ours.speed_over(fused),
        "step_over_unfused": ours.speed_over(unfused),
        "product_share": operations / ours.median / rate,
    }


def bare_run(root: Path) -> float:
    dataset = timm.data.create_dataset("", str(root), "train")
    loader = timm.data.create_loader(
        dataset,
        224,
        _BATCH,
        is_training=True,
        color_jitter=None,  # type: ignore[arg-type]
        interpolation="bicubic",
        num_workers=_WORKERS,
        persistent_workers=_WORKERS > 0,
        pin_memory=ON_GPU,
        device=DEVICE,
    )
    model = stock_model(classes=len(dataset.reader.class_to_idx))
    step = stepper(model, _DTYPE)
    started = time.perf_counter()
    for images, labels in loader:
        step(images, labels)
    next(model.parameters()).sum().item()  # waits for the device
    return time.perf_counter() - started


def own_run(root: Path, directory: Path) -> float:
    data = ["data=imagenet", f"data.root={root}", f"data.batch_size={_BATCH}", f"data.workers={_WORKERS}"]
    precision = "bf16-mixed" if _DTYPE is torch.bfloat16 else "32"
    trainer = [f"trainer.max_steps={_STEPS}", f"trainer.precision={precision}"]
    vitmask("train", *data, "augment=crop_flip", *trainer, f"hydra.run.dir={directory}")
    return training_seconds(directory, _BATCH)


def whole_run(rounds: int, images: Path | None) -> dict[str, float]:
    with scratch_folder() as scratch:
        files, source = photo_files(images, scratch)
        root = link_dataset(files, scratch / "data", _BATCH * _STEPS)
        pairs = [(own_run(root, scratch / f"run{number}"), bare_run(root)) for number in range(rounds)]
    ours, bare = (Timing(list(seconds)) for seconds in zip(*pairs, strict=True))
    print(f"\n{f'{_STEPS} steps, {rounds} rounds':28}{'images/s':>14}  on {source}")
    print(
        f"{'vitmask train, sdpa':28}{ours.rate(_BATCH * _STEPS):>14}  with W&B offline, probes and clipping"
    )
    print(f"{'timm model and loader':28}{bare.rate(_BATCH * _STEPS):>14}\n{ours.speed_over(bare):.2f}x timm")
    return {"run": ours.speed_over(bare)}


def watched_loop(rounds: int = 5) -> dict[str, float]:
    """What `watch` adds to a plain loop. It is clocked directly: two whole loops differ by more by chance."""
    print(describe_machine())
    micro = sorted(_share_of_watch(_MICRO, steps=300, batch=120) for _ in range(rounds))
    print(f"watch adds {', '.join(f'{share:.1%}' for share in micro)} to vit_micro: 300 steps of 120 images")
    tiny = _share_of_watch({"img_size": 224}, steps=100, batch=16)
    print(f"watch adds {tiny:.1%} to ViT-Ti/16: 100 steps of 16 images")
    return {"watched_loop": 1 / (1 + median(micro)), "watched_vit_tiny": 1 / (1 + tiny)}


def _share_of_watch(sizes: dict[str, Any], *, steps: int, batch: int) -> float:
    model = timm.create_model("vit_tiny_patch16_224", num_classes=10, **sizes).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    images = torch.randn(batch, 3, sizes["img_size"], sizes["img_size"], device=DEVICE)
    labels = torch.arange(batch, device=DEVICE) % 10
    marks = []  # the loop's own work lies between the first two, the next two, and so on
    optimizer.register_step_pre_hook(lambda *_: marks.append(time.perf_counter()))  # it follows watch's hook
    with scratch_folder() as folder:
        started = time.perf_counter()
        with watch(model, folder / "run") as watched:
            for step in range(1, steps + 1):
                marks.append(time.perf_counter())
                loss = F.cross_entropy(model(images), labels)
                optimizer.zero_grad()
                loss.backward()
                marks.append(time.perf_counter())
                optimizer.step()
                marks.append(time.perf_counter())
                watched.log({"train/loss": loss}, step=step)
        return (time.perf_counter() - started) / (sum(marks[1::2]) - sum(marks[::2])) - 1
