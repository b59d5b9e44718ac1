"""What `watch` adds to a plain loop: the default run's model and batch, for its 300 steps."""

import time
from collections.abc import Callable
from typing import Any

import timm
import torch
import torch.nn.functional as F

from benchmarks.measuring import DEVICE, describe_machine, scratch_folder
from vitmask import watch

_STEPS, _BATCH = 300, 120


def run(rounds: int = 3) -> dict[str, float]:
    """The time inside `watch` is clocked directly, since two whole loops differ by more by chance."""
    print(describe_machine())
    shares = sorted(_share_of_watch() for _ in range(rounds))
    print(f"watch adds {', '.join(f'{share:.1%}' for share in shares)} to {_STEPS} steps of {_BATCH} images")
    return {"watched_loop": 1 / (1 + shares[len(shares) // 2])}


def _share_of_watch() -> float:
    model = timm.create_model(
        "vit_tiny_patch16_224", img_size=28, patch_size=7, embed_dim=64, depth=4, num_heads=4, num_classes=10
    ).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    images, labels = torch.randn(_BATCH, 3, 28, 28, device=DEVICE), torch.arange(_BATCH, device=DEVICE) % 10
    inside = 0.0

    def clocked(work: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        nonlocal inside
        started = time.perf_counter()
        work(*args, **kwargs)
        inside += time.perf_counter() - started

    with scratch_folder() as folder:
        watched, started = watch(model, folder / "run"), time.perf_counter()
        clocked(watched.__enter__)
        for step in range(1, _STEPS + 1):
            loss = F.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            clocked(watched.before_optimizer_step)  # which the optimiser's hook would call
            optimizer.step()
            clocked(watched.log, {"train/loss": loss}, step=step)
        clocked(watched.__exit__, None, None, None)
        return inside / (time.perf_counter() - started - inside)
