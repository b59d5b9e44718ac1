"""A Lightning Trainer that leaves launching, signals and checkpoints to us."""

import logging
import warnings
from typing import Any

import torch
import torch.distributed as dist
from lightning import Callback, Trainer
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel

from vitmask.training.ranks import Ranks


class _AlreadyLaunched(LightningEnvironment):
    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self.ranks = ranks

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return self.ranks.seat.local_rank

    def node_rank(self) -> int:
        return self.ranks.rank // self.ranks.hardware.per_node

    def teardown(self) -> None:
        pass


class _RepeatableDDP(DDPStrategy):
    def _setup_model(self, model: torch.nn.Module) -> DistributedDataParallel:
        wrapped = super()._setup_model(model)
        if self.root_device.type == "cpu" and self.world_size > 2:
            wrapped.register_comm_hook(None, _mean_in_rank_order)
        return wrapped


def _mean_in_rank_order(state: object, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """A ring's order of sums follows the buckets, which DDP regroups after the first step of every resume."""
    own = bucket.buffer()
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    gathered = dist.all_gather(parts, own, async_op=True).get_future()
    return gathered.then(lambda _: own.copy_(sum(parts[1:], parts[0])).div_(len(parts)))


def build_trainer(
    ranks: Ranks,
    callbacks: list[Callback],
    scaler: torch.GradScaler | None,
    *,
    accumulate: int,
    has_unused: bool,
) -> Trainer:
    _quieten_lightning()
    hardware = ranks.hardware
    plugins: list[Any] = [_AlreadyLaunched(ranks)]
    if hardware.precision != "32":
        # Given only the name, Lightning would run 16-mixed as bf16 on a CPU.
        plugins.append(MixedPrecision(hardware.precision, ranks.device.type, scaler))  # type: ignore[arg-type]
    ddp = _RepeatableDDP(find_unused_parameters=has_unused, gradient_as_bucket_view=True)
    trainer = Trainer(
        accelerator=ranks.device.type,
        devices=list(hardware.gpus) or hardware.per_node,
        num_nodes=hardware.nodes,
        strategy=ddp if ranks.world > 1 else "auto",
        plugins=plugins,
        callbacks=callbacks,
        accumulate_grad_batches=accumulate,
        max_epochs=-1,
        use_distributed_sampler=False,
        num_sanity_val_steps=0,
        inference_mode=False,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    # Lightning's own SIGTERM handling exits 0 without saving, and waits for the device on every batch.
    vars(trainer._signal_connector)["register_signal_handlers"] = lambda: None
    vars(trainer.fit_loop.epoch_loop)["_broadcast_sigterm_tensor"] = lambda: None
    return trainer


def _quieten_lightning() -> None:
    """Its advice is about choices that are made on purpose here."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"lightning\.")
