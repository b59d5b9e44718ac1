"""What `watch` adds to a plain loop: the default run's model and batch, and ViT-Ti/16."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

import timm
import torch
import torch.nn.functional as F

from benchmarks.measuring import DEVICE, describe_machine, scratch_folder
from vitmask import watch

_MICRO = {"img_size": 28, "patch_size": 7, "embed_dim": 64, "depth": 4, "num_heads": 4}


def run(rounds: int = 5) -> dict[str, float]:
    """The time inside `watch` is clocked directly, since two whole loops differ by more by chance."""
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
    inside = 0.0

    def clocked(work: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        nonlocal inside
        started = time.perf_counter()
        work(*args, **kwargs)
        inside += time.perf_counter() - started

    with scratch_folder() as folder:
        watched, started = watch(model, folder / "run"), time.perf_counter()
        clocked(watched.__enter__)
        for step in range(1, steps + 1):
            loss = F.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            clocked(watched.before_optimizer_step)  # which the optimiser's hook would call
            optimizer.step()
            clocked(watched.log, {"train/loss": loss}, step=step)
        clocked(watched.__exit__, None, None, None)
        return inside / (time.perf_counter() - started - inside)
