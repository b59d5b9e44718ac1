"""Short training runs in a plain loop, which needs only torch: eager, compiled, and on two ranks."""

import json
import math
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from benchmarks.measuring import DEVICE
from torch import nn

from gpu.backends import model_and_batch
from gpu.machine import DTYPES, ON_GPU, half_precision
from gpu.steps import Row

COMPILER = "inductor" if ON_GPU else "eager"  # on a CPU, inductor would take longer than all the rest
_STEPS = 10 if ON_GPU else 3
_SAME_CURVE = 0.1  # of the fall in the loss


def train(name: str, backend: str, *, compiled: bool = False, ranks: int = 1) -> Iterator[Row]:
    """The loss on one batch must fall. With `compiled` or `ranks`, it must follow that of the plain run."""
    if ON_GPU and torch.cuda.device_count() < ranks:
        yield Row(name, "skipped", "There is only one GPU.")
        return
    found = _losses(backend, compiled) if ranks == 1 else _losses_on_ranks(backend, compiled, ranks)
    is_right = all(map(math.isfinite, found)) and found[-1] < found[0]
    detail, figures = f"{half_precision()} loss {found[0]:.3f} to {found[-1]:.3f}", {"losses": found}
    if compiled or ranks > 1:
        figures["plain"] = plain = _losses(backend, compiled=False)
        gap = max(abs(ours - theirs) for ours, theirs in zip(found, plain, strict=True))
        is_right = is_right and gap <= _SAME_CURVE * (plain[0] - plain[-1])
        detail += f", within {gap:.1e} of the plain run{f' (compiler: {COMPILER})' if compiled else ''}"
    yield Row(name, "pass" if is_right else "FAIL", detail, figures)


def _losses(backend: str, compiled: bool, rank: int = 0, ranks: int = 1) -> list[float]:
    device, dtype = torch.device("cuda", rank) if ON_GPU else DEVICE, DTYPES[half_precision()]
    model, images, labels = model_and_batch(backend, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4 if ON_GPU else 1e-3)
    scaler = torch.amp.GradScaler(device.type, init_scale=1024.0, enabled=dtype == torch.float16)
    if ranks > 1:
        model = nn.parallel.DistributedDataParallel(model, device_ids=[rank] if ON_GPU else None)
    forward = torch.compile(model, backend=COMPILER) if compiled else model
    losses = []
    for _ in range(_STEPS):
        with torch.autocast(device.type, dtype):
            loss = F.cross_entropy(forward(images[rank::ranks]), labels[rank::ranks])
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.detach() / ranks)
    curve = torch.stack(losses)
    if ranks > 1:
        dist.all_reduce(curve)
    return curve.tolist()


def _losses_on_ranks(backend: str, compiled: bool, ranks: int) -> list[float]:
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ[variable] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory(prefix="vitmask-gpu-") as folder:
        arguments = backend, compiled, ranks, Path(folder)
        torch.multiprocessing.start_processes(
            _rank, arguments, ranks, start_method="spawn" if ON_GPU else "fork"
        )
        return json.loads(Path(folder, "losses.json").read_text())


def _rank(rank: int, backend: str, compiled: bool, ranks: int, folder: Path) -> None:
    if ON_GPU:
        torch.cuda.set_device(rank)
    store = dist.FileStore(str(folder / "store"), ranks)
    dist.init_process_group("nccl" if ON_GPU else "gloo", store=store, rank=rank, world_size=ranks)
    losses = _losses(backend, compiled, rank, ranks)
    if rank == 0:
        (folder / "losses.json").write_text(json.dumps(losses))
    dist.destroy_process_group()
