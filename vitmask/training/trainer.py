"""A Lightning Trainer that leaves launching, signals and checkpoints to us."""

import logging
import warnings
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy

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


def build_trainer(
    ranks: Ranks,
    callbacks: list[Callback],
    scaler: torch.GradScaler | None,
    *,
    accumulate: int,
    has_unused: bool,
) -> Trainer:
    _quieten_lightning()
    hardware, on_cpu = ranks.hardware, ranks.device.type == "cpu"
    plugins: list[Any] = [_AlreadyLaunched(ranks)]
    if hardware.precision != "32":
        # Given only the name, Lightning would run 16-mixed as bf16 on a CPU.
        plugins.append(MixedPrecision(hardware.precision, ranks.device.type, scaler))  # type: ignore[arg-type]
    # Looking for unused parameters also stops DDP from regrouping its buckets after the first step, which
    # would change the order of sums and so the bits of a resumed run.
    ddp = DDPStrategy(find_unused_parameters=has_unused or on_cpu, gradient_as_bucket_view=True)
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
