"""The Lightning module: one optimiser step, and one validation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from lightning import LightningModule
from timm.utils import ModelEmaV3
from torch import Tensor
from torch.optim import Optimizer

from vitmask.data.batches import FILLER, Batch
from vitmask.data.order import derive_seed
from vitmask.errors import ConfigError, DataError
from vitmask.settings import Settings
from vitmask.terminal import some_of
from vitmask.training.classifier import Classifier, score_sums, training_loss
from vitmask.training.datamodule import require_readable
from vitmask.training.optimizer import build_optimizer, needs_second_derivative
from vitmask.training.plan import Plan


class StepResult(NamedTuple):
    step: int
    lr: float
    # Left on the device, to be read some steps later:
    numbers: (
        Tensor  # this rank's loss, the gradient's norm, the loss scale, then each parameter's gradient norm
    )


class ViTModule(LightningModule):
    """It counts its own steps, so that nothing depends on where Lightning's loops were when a run stopped."""

    def __init__(
        self, classifier: Classifier, settings: Settings, plan: Plan, scaler: torch.GradScaler | None
    ) -> None:
        super().__init__()
        self.classifier, self.settings, self.plan, self.scaler = classifier, settings, plan, scaler
        network, optim = classifier.network, settings.optim
        self.trainable = {name: tensor for name, tensor in network.named_parameters() if tensor.requires_grad}
        self.optimizer: Any = build_optimizer(network, optim)
        self.second_order = needs_second_derivative(optim, settings.attention)
        self.ema = ModelEmaV3(network, optim.ema_decay).requires_grad_(False) if optim.ema_decay else None
        self.compiled = _compiled(network, settings.trainer.compile)
        self.step = 0
        self.results: list[StepResult] = []  # of the steps that have not been recorded yet
        self.unreadable: dict[str, str] = {}
        self.validation_sums: dict[str, Tensor] = {}
        self._losses: list[Tensor] = []
        self._halted = False
        self._poison: Tensor | float = 1.0

    def configure_optimizers(self) -> Optimizer:
        return self.optimizer

    def loss(
        self, batch: Batch, step: int, part: int, network: Callable[[Any], Tensor] | None = None
    ) -> Tensor:
        self._reseed("dropout", step, self.global_rank * self.settings.trainer.accumulate_grad_batches + part)
        return training_loss(self.classifier(batch, network), batch, self.settings.augment.label_smoothing)

    def training_step(self, batch: Batch, batch_index: int) -> Tensor:
        if batch.unreadable:
            self.unreadable |= batch.unreadable
            if (batch.labels == FILLER).any():
                names = some_of(f"{name} ({reason})" for name, reason in batch.unreadable.items())
                raise DataError(f"No readable image could be found to replace {names}. Check data.root.")
        loss = self.loss(batch, self.step, len(self._losses), self.compiled)
        self._losses.append(loss.detach())
        if self.scaler is None:
            return loss
        # From the first non-finite loss the scaler must skip every step, so that it can be replayed.
        self._poison = self._poison + 0 * loss.detach()
        return loss * self._poison

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        loss.backward(create_graph=self.second_order)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = self.plan.lr_after(self.step) * group.get("lr_scale", 1.0)
        super().optimizer_step(*args, **kwargs)  # the last forward and backward pass run inside it
        self.step += 1
        if self.ema is not None:
            self.ema.update(self.classifier.network)

    @torch.no_grad()
    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        fused = bool(self.optimizer.defaults.get("fused"))
        if self.scaler is not None and fused:
            self.scaler.unscale_(self.optimizer)  # Lightning leaves that to a fused step, after our clipping
        loss, self._losses = torch.stack(self._losses).mean(), []
        zero, one = torch.zeros_like(loss), torch.ones_like(loss)
        norms = torch.stack(
            torch._foreach_norm([zero if p.grad is None else p.grad for p in self.trainable.values()])
        )
        norm = torch.linalg.vector_norm(norms)
        if self.settings.optim.clip_norm is not None:
            torch.nn.utils.clip_grads_with_norm_(self.trainable.values(), self.settings.optim.clip_norm, norm)
        scale = one if self.scaler is None else self.scaler.scale(one)
        numbers = torch.cat([torch.stack([loss, norm, scale]), norms])
        self.results.append(StepResult(self.step + 1, self.plan.lr_after(self.step), numbers))

        # From the first non-finite gradient the weights stand still, so that its step can be replayed.
        if self.scaler is None and fused:  # a fused step reads this flag on the device
            self.optimizer.found_inf = getattr(self.optimizer, "found_inf", zero).maximum(
                1 - norm.isfinite().float()
            )
        elif self.scaler is None and (self._halted or not norm.isfinite()):
            self._halted = True
            self.optimizer.zero_grad()
        self._reseed("optimiser", self.step)  # some optimisers draw, and every rank must draw the same

    def on_train_epoch_end(self) -> None:
        self.trainer.should_stop = self.step >= self.plan.steps

    def on_validation_start(self) -> None:
        self.validation_sums = {}

    def validation_step(self, batch: Batch, batch_index: int) -> None:
        require_readable(batch)
        networks = {"val/": self.classifier.network} | ({"val/ema_": self.ema.module} if self.ema else {})
        for prefix, network in networks.items():
            sums = score_sums(self.classifier(batch, network), batch.labels)
            self.validation_sums[prefix] = sums + self.validation_sums.get(prefix, 0)

    def progress_state(self) -> dict[str, Any]:
        """With the seed, this is all that a run needs to go on."""
        state = {"step": self.step, "state_dict": self.classifier.network.state_dict()}
        state |= {"optimizer": self.optimizer.state_dict(), "unreadable": self.unreadable}
        state |= {"state_dict_ema": self.ema.module.state_dict()} if self.ema else {}
        return state | ({"scaler": self.scaler.state_dict()} if self.scaler else {})

    def restore(self, state: dict[str, Any]) -> None:
        self.step, self.unreadable = state["step"], state["unreadable"]
        self.classifier.network.load_state_dict(state["state_dict"])
        self.optimizer.load_state_dict(state["optimizer"])
        if self.ema is not None:
            self.ema.module.load_state_dict(state["state_dict_ema"])
        if self.scaler is not None:
            self.scaler.load_state_dict(state["scaler"])

    def _reseed(self, *keys: object) -> None:
        seed = derive_seed(self.settings.seed, *keys)
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)


def _compiled(network: torch.nn.Module, backend: bool | str) -> Callable[[Any], Tensor] | None:
    """A function beside the network, which keeps its state keys and stays eager for probes."""
    if not backend:
        return None
    if backend is not True and backend not in (known := torch.compiler.list_backends(exclude_tags=())):
        raise ConfigError(
            f"torch.compile has no backend {backend}. Set trainer.compile=true, or {some_of(known)}."
        )
    return torch.compile(network.forward, backend="inductor" if backend is True else backend)
