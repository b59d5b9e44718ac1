"""ViT-S/16 at 224 px: one step, and a whole `vitmask train`, against bare timm loops."""

import time
from collections.abc import Callable
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.measuring import (
    DEVICE,
    Timing,
    Work,
    describe_machine,
    in_turns,
    product_rate,
    scratch_folder,
)
from benchmarks.photos import link_dataset, photo_files
from benchmarks.runs import training_seconds, vitmask
from vitmask import swap_attention
from vitmask.attention import masked_safe
from vitmask.attention._compat import cpu_has_bf16
from vitmask.distributed.cores import usable_cores
from vitmask.numerics.precision import autocast_to
from vitmask.settings import OptimSettings
from vitmask.training.optimizer import build_optimizer

_MODEL = "vit_small_patch16_224"
_ON_GPU = DEVICE.type == "cuda"
_BATCH, _STEPS, _WORKERS = (256, 100, min(12, usable_cores())) if _ON_GPU else (8, 20, 0)
# Where bf16 is emulated, its products take ten times as long and hide everything else.
_DTYPE = torch.bfloat16 if _ON_GPU or cpu_has_bf16() else torch.float32


def stock_model(fused: bool = True, classes: int = 1000) -> nn.Module:
    model = timm.create_model(_MODEL, num_classes=classes)
    for block in model.blocks:  # type: ignore[union-attr]
        block.attn.fused_attn = fused
    return model.to(DEVICE)


def stepper(
    model: nn.Module, optimizer: torch.optim.Optimizer, dtype: torch.dtype
) -> Callable[[Tensor, Tensor], None]:
    def step(images: Tensor, labels: Tensor) -> None:
        with autocast_to(DEVICE, dtype):
            loss = F.cross_entropy(model(images), labels, label_smoothing=0.1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def one_step(rounds: int, batch: int, dtype: torch.dtype) -> dict[str, float]:
    images = torch.randn(batch, 3, 224, 224, device=DEVICE)
    labels = torch.randint(1000, (batch,), device=DEVICE)

    def work(model: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> Work:
        step = stepper(model, optimizer or torch.optim.AdamW(model.parameters()), dtype)
        return lambda: step(images, labels)

    safe = swap_attention(stock_model(), masked_safe)
    works = {
        "masked_safe, fused AdamW": work(safe, build_optimizer(safe, OptimSettings.parse({}))),
        "timm": work(stock_model()),
        "timm, unfused attention": work(stock_model(fused=False)),
    }
    with FlopCounterMode(display=False) as counter:
        stock_model(fused=False)(images[:1]).sum().backward()
    operations, rate = counter.get_total_flops() * batch, product_rate(dtype)
    times = in_turns(works, rounds)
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
        pin_memory=_ON_GPU,
        device=DEVICE,
    )
    model = stock_model(classes=len(dataset.reader.class_to_idx))
    step = stepper(model, torch.optim.AdamW(model.parameters()), _DTYPE)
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


def run(rounds: int = 9, images: Path | None = None, emulated_bf16: bool = False) -> dict[str, float]:
    batch, dtype = (1, torch.bfloat16) if emulated_bf16 else (_BATCH, _DTYPE)
    print(f"{describe_machine()}\nViT-S/16 in {str(dtype).removeprefix('torch.')}, batch {batch}; medians")
    step = one_step(rounds, batch, dtype)
    return step if emulated_bf16 else step | whole_run(max(1, rounds // 3), images)
