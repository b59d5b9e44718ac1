"""`ViTClassifier`, the Lightning module: one optimiser step, and one validation."""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer

from vitmask.attention.routes import passes_of
from vitmask.attention.swap import extra_loss, extra_losses, set_progress
from vitmask.data.batches import Images, Labels, Patches, derive_seed
from vitmask.errors import ConfigError
from vitmask.models.native import native_input
from vitmask.models.structure import Usage
from vitmask.recording.replay import Replay
from vitmask.settings import OptimSettings
from vitmask.terminal import some_of, warn
from vitmask.training._compat import muon_in_float32, norms_of, skip_fused_steps
from vitmask.training.ddp import wrap_again
from vitmask.training.ema import WeightAverage
from vitmask.training.groups import ParameterGroups, Switches, groups_of_format_1, read_switches, set_switches
from vitmask.training.optimizer import LearningRate, build_optimizer, needs_second_derivative
from vitmask.training.scores import score_sums, scores_from, training_loss


class StepResult(NamedTuple):
    """One optimiser step's figures. They are left on the device, to be read some steps later."""

    lr: float
    loss_names: list[str]  # `train/loss`, then each extra loss
    numbers: Tensor  # this rank's losses, the gradient's norm, the loss scale, then each parameter's norm


class ViTClassifier(LightningModule):
    """An image classifier for any Trainer, and any batches of (images, labels).

    It logs `train/loss`, `train/lr` and `train/grad_norm`, and `val/loss`, `val/top1`, `val/top5` and
    `val/count`. The learning rate warms up and then falls over the Trainer's steps. A swapped
    model's backends are told the progress, and each loss that they add is trained on and logged.

    Args:
        model: Maps normalised (B, 3, H, W) images to logits.
        label_smoothing: As in torch's cross-entropy.
        seed: If given, dropout depends only on it, the step and the rank, so that a run resumes exactly.
        compile: True, or the name of a `torch.compile` backend, to compile the training pass.
        mask_queries: With padded patches, mask the padded queries as well as the keys.
        **optim: Any `optim` key of the config, such as `lr`, `weight_decay`, `warmup_steps` or `name`.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        label_smoothing: float = 0.0,
        seed: int | None = None,
        compile: bool | str = False,
        mask_queries: bool = False,
        **optim: Any,
    ) -> None:
        super().__init__()
        self.model, self.optim = model, OptimSettings.parse(optim)
        self.label_smoothing, self.seed, self.mask_queries = label_smoothing, seed, mask_queries
        self.ema = WeightAverage(model, self.optim.ema_decay) if self.optim.ema_decay else None
        self.compiler = "inductor" if compile is True else compile or None  # torch.compile's backend
        self.compiled_forward = _compiled(model, self.compiler)
        self.usage: Usage | None = None  # of a trial pass, which shows the model's kernels and their order
        self.resumed: dict[str, Any] = {}  # a checkpoint's "switches", "groups" and "optimizer", for `fit`
        self.scores: dict[str, float] = {}  # of the last validation
        # Set by a loop that reads `step_result` itself, some steps late. After a NaN the weights wait for it.
        self.is_read_later = False
        self.progress: tuple[int, Any] | None = None  # the steps done and their total, as the backends know
        self._losses: list[dict[str, Tensor]] = []  # of each accumulated pass, by the name that is logged
        self._sums: dict[str, Tensor] = {}
        self._is_fitting = False
        self._nan_so_far: Tensor | float = 0.0

    def forward(self, images: Images, network: Callable[[Any], Any] | None = None) -> Tensor:
        """The logits. `network` stands in for the model, as its compiled or averaged form does."""
        if isinstance(images, Patches):
            prefix: Any = self.model.num_prefix_tokens
            inputs: Any = native_input(*images, prefix_tokens=prefix, mask_queries=self.mask_queries)
        else:
            inputs = images.to(self.dtype)
        output = (self.model if network is None else network)(inputs)
        logits = getattr(output, "logits", output)  # Hugging Face's models wrap them
        if not isinstance(logits, Tensor):
            raise ConfigError(
                f"The model returns a {type(logits).__name__}. Make its forward return the logits alone, as "
                "one tensor of shape (images, classes)."
            )
        return logits.float()

    @property
    def optimizer(self) -> Optimizer:
        return self.groups.optimizer

    def setup(self, stage: str) -> None:
        self._is_fitting = stage == "fit"

    def configure_optimizers(self) -> Optimizer:
        # Lightning refuses to clip for a fused optimiser in mixed precision.
        may_fuse = not self.trainer.gradient_clip_val
        options = {"may_fuse": may_fuse, "resumes": bool(self.resumed.get("groups"))}
        build = partial(build_optimizer, self.model, self.optim, self.usage, **options)
        self.groups = ParameterGroups(self.model, build, self.optim.lr)
        self._model_parameters = list(self.model.parameters())  # frozen ones too: a callback may thaw them
        self._trainable = [parameter.requires_grad for parameter in self._model_parameters]
        self._first_switches = read_switches(self.model)
        return self.optimizer

    def on_fit_start(self) -> None:
        resumed, self.resumed = self.resumed, {}  # only now, since callbacks freeze and regroup until here
        set_switches(self.model, resumed.get("switches") or {})
        if resumed.get("groups"):
            self.groups.load_state_dict(resumed["groups"], resumed["optimizer"])

    def on_train_start(self) -> None:
        optim = self.optim
        trainer: Any = self.trainer
        steps = trainer.estimated_stepping_batches if trainer.estimated_stepping_batches > 0 else math.inf
        warmup = optim.warmup_steps
        if warmup is None:
            batches = optim.warmup_epochs and optim.warmup_epochs * trainer.num_training_batches
            warmup = round(batches / trainer.accumulate_grad_batches)
        if warmup > steps and trainer.is_global_zero and not trainer.fast_dev_run:
            warn(
                f"The warm-up of {warmup:,} steps outlasts the run's {steps:,}, so the learning rate reaches "
                f"only {100 * steps / warmup:.2g}% of optim.lr. Lower optim.warmup_steps."
            )
        self._rate = LearningRate(optim, warmup, steps)
        self._has_context = bool(passes_of(self.model))  # spares most steps a walk through the modules
        self.groups.set_rate(self._rate.after(self.global_step))
        self.set_progress(self.global_step, steps)

    # One optimiser step, in the order in which Lightning calls its parts.

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self.groups.take_in_thawed()
        if (trainable := [each.requires_grad for each in self._model_parameters]) != self._trainable:
            self._trainable = trainable
            wrap_again(self.trainer.strategy)

    def training_step(self, batch: tuple[Images, Labels], batch_idx: int) -> Tensor:
        images, labels = batch
        self.seed_dropout(self.global_step, part=len(self._losses))
        loss = training_loss(self(images, self.compiled_forward), labels, self.label_smoothing)
        extra = extra_losses(self.model) if self._has_context else {}
        loss = sum(extra.values(), loss)
        self._losses.append(
            {f"train/{name}": part.detach() for name, part in {"loss": loss, **extra}.items()}
        )
        if not self.is_read_later or self.trainer.scaler is None:
            return loss
        # From the first non-finite loss the scaler must skip every step, so that it can be replayed.
        self._nan_so_far = self._nan_so_far + 0 * loss.detach()
        return loss * (1 + self._nan_so_far)

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        loss.backward(create_graph=needs_second_derivative(self.optim))

    @torch.no_grad()
    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        scaler, parameters = self.trainer.scaler, self._model_parameters
        if scaler is not None and self.optimizer.defaults.get("fused"):
            scaler.unscale_(self.optimizer)  # Lightning leaves that to a fused step, after our clipping
        losses, self._losses = _mean_by_name(self._losses), []
        zero, one = torch.zeros_like(losses["train/loss"]), torch.ones_like(losses["train/loss"])
        norms = norms_of([zero if parameter.grad is None else parameter.grad for parameter in parameters])
        norm, lr = torch.linalg.vector_norm(norms), max(group["lr"] for group in optimizer.param_groups)
        if self.optim.clip_norm is not None:
            torch.nn.utils.clip_grads_with_norm_(parameters, self.optim.clip_norm, norm)

        values = {**losses, "train/grad_norm": norm, "train/lr": zero + lr}
        if not self.is_read_later or self.trainer.progress_bar_callback is not None:
            self._log(values)
        else:
            self.trainer.callback_metrics.update(values)  # all that `log` would do, at a fraction of its cost
        if self.is_read_later:
            scalars = torch.stack([*losses.values(), norm, scaler.scale(one) if scaler else one])
            self.step_result = StepResult(lr, list(losses), torch.cat([scalars, norms]))
            if scaler is None:
                self._hold_weights_after_nan(norm)
        self._reseed("optimiser", self.global_step)  # some optimisers draw, and every rank must draw the same

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        next_step = self.global_step + 1
        may_emulate_bf16 = self.device.type == "cpu" and self.trainer.precision != "bf16-mixed"
        with muon_in_float32() if may_emulate_bf16 else nullcontext():
            super().optimizer_step(*args, **kwargs)  # the last part's forward and backward pass run inside it
        if self.ema is not None:
            self.ema.update(self.model)
        self.groups.set_rate(self._rate.after(next_step))
        if self._has_context:
            self.set_progress(next_step, self._rate.steps)

    # One validation.

    def on_validation_start(self) -> None:
        self._sums, self.scores = {}, {}

    def validation_step(self, batch: tuple[Images, Tensor], batch_idx: int) -> None:
        images, labels = batch
        networks = {"val/": self.model} | ({"val/ema_": self.ema.module} if self.ema else {})
        for prefix, network in networks.items():
            self._sums[prefix] = score_sums(self(images, network), labels) + self._sums.get(prefix, 0)
        if [batch_idx + 1] == self.trainer.num_val_batches:
            self._log_scores()  # now, so that callbacks find them in on_validation_epoch_end

    def on_validation_epoch_end(self) -> None:
        if not self.scores:
            self._log_scores()

    # A stock Trainer's checkpoints, which `validate` and `test` may load with no training.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint |= {"progress": self.progress, "ema_steps": self.ema.steps if self.ema else 0}
        if "optimizer_states" in checkpoint and hasattr(self, "groups"):
            # Lightning may save at the end of a validation, while all is in eval mode.
            switches = {key: value for key, value in self.switched().items() if key[1] != "training"}
            checkpoint |= {"groups": self.groups.state_dict(), "switches": switches}
            checkpoint["optimizer_states"] = [self.optimizer.state_dict()]  # in those groups

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if checkpoint.get("progress"):
            self.set_progress(*checkpoint["progress"])
        if self.ema is not None:
            self.ema.steps = checkpoint.get("ema_steps", math.inf)
        if self._is_fitting and checkpoint.get("optimizer_states"):
            saved, names = checkpoint["optimizer_states"][0], self.model.state_dict()
            groups = checkpoint.get("groups") or groups_of_format_1(self.model, self.optim, saved, names)
            self.resumed = {"groups": groups, "optimizer": saved, "switches": checkpoint.get("switches")}

    # For passes outside the loop.

    def switched(self) -> Switches:
        """What callbacks have frozen, thawed or put in another mode since their `setup`."""
        return dict(sorted(read_switches(self.model).items() - self._first_switches.items()))

    def set_progress(self, step: int, total: Any) -> None:
        """Tell the backends of the model and of its average. With an infinite `total`, progress stays 0."""
        self.progress = step, max(step, total)  # `min_epochs` can take a Trainer past its estimate
        set_progress(self, *self.progress)

    def seed_dropout(self, step: int, part: int) -> None:
        """Seed the random state as for one accumulated part of the step that follows `step` done ones."""
        self._reseed("dropout", step, self.global_rank * self.trainer.accumulate_grad_batches + part)

    def replay(self, batch: tuple[Images, Labels], dtype: torch.dtype) -> Replay:
        """A batch's pass through the model and the loss, for the recorder."""

        def loss(logits: Tensor) -> Tensor:
            return training_loss(logits, batch[1], self.label_smoothing) + extra_loss(self.model)

        return Replay(self.model, batch[0], self, loss, dtype, self.compiler)

    def _log_scores(self) -> None:
        for prefix, sums in self._sums.items():
            by_rank = sums.new_zeros(self.trainer.world_size, len(sums))
            by_rank[self.global_rank] = sums  # adding zeros is exact, so the ranks' order decides the sum
            self.scores |= scores_from(
                self.trainer.strategy.reduce(by_rank, reduce_op="sum").tolist(), prefix
            )
        self._log({name: float(value) for name, value in self.scores.items()}, sync_dist=True)

    def _log(self, values: dict[str, Any], **options: Any) -> None:
        # A logger or a bar reads the value at once, which makes the host wait for the device.
        to_loggers = False if self.is_read_later else None
        for name, value in values.items():
            to_bar = name in ("train/loss", "val/top1") and self.trainer.progress_bar_callback is not None
            self.log(name, value, prog_bar=to_bar, logger=to_loggers, batch_size=1, **options)

    def _hold_weights_after_nan(self, norm: Tensor) -> None:
        """From the first non-finite gradient no step changes the weights, so that it can be replayed."""
        self._nan_so_far = self._nan_so_far + 0 * norm
        if self.optimizer.defaults.get("fused"):
            skip_fused_steps(self.optimizer, self._nan_so_far.isnan())
        elif self._nan_so_far.isnan():
            self.optimizer.zero_grad()

    def _reseed(self, *keys: object) -> None:
        if self.seed is None:
            return
        torch.default_generator.manual_seed(seed := derive_seed(self.seed, *keys))
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        elif self.device.type == "mps":
            torch.mps.manual_seed(seed)


def _mean_by_name(passes: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Each loss's mean over a step's passes. A pass that lacks one counts as zero."""
    by_name = defaultdict(list)
    for losses in passes:
        for name, value in losses.items():
            by_name[name].append(value.to(losses["train/loss"]))
    return {name: torch.stack(values).sum() / len(passes) for name, values in by_name.items()}


def _compiled(model: nn.Module, backend: str | None) -> Callable[[Any], Tensor] | None:
    """The model's call with its hooks, compiled. The model keeps its state keys, and is eager for probes."""
    if not backend:
        return None
    if backend not in (known := torch.compiler.list_backends(exclude_tags=())):
        raise ConfigError(
            f"torch.compile has no backend {backend}. Set trainer.compile=true, or {some_of(known)}."
        )
    compiled: Any = torch.compile(model, backend=backend)
    return compiled.__call__  # the module itself would be registered as a child
