"""`watch`: probes, the NaN diagnosis and a run directory for a training loop of your own."""

import json
import math
import operator
import os
import re
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from vitmask.atomic import atomic_write
from vitmask.attention._compat import tensors_in
from vitmask.errors import ConfigError, RunError
from vitmask.failures import Failure
from vitmask.numerics._compat import all_finite_on_cpu
from vitmask.numerics.nan_trace import Origin
from vitmask.numerics.probes import TOKENS, Measurement
from vitmask.recording.flops import count_flops
from vitmask.recording.last_pass import LastPassHook, Pass, is_compiled, unwrapped
from vitmask.recording.recorder import MIN_PROBE_INTERVAL, Recorder
from vitmask.recording.replay import unreached_sites
from vitmask.recording.resumption import Resumption, claimed
from vitmask.runs.directory import RunDirectory
from vitmask.runs.logs import Row
from vitmask.terminal import some_of, warn

_FIRST_IMAGES = 8  # to probe, until it is known how many tokens one has
_PRECISIONS = {torch.bfloat16: "bf16-mixed", torch.float16: "16-mixed"}
_HYPERPARAMETERS = ("lr", "weight_decay", "betas", "momentum", "eps")
_ORIGIN_FILE = "non-finite.json"
_SECONDS_FOR_OTHER_RANKS = 10
_NO_PASS = (
    "watch saw no training pass of the model. Call it as model(...), not model.forward(...), and enter watch "
    "before a compiled model first runs."
)
_NO_SITES = (
    "The model computes no plain softmax attention, fused or written out, so there is nothing to probe. "
    "diff_models compares any two models."
)


def watch(
    model: nn.Module,
    directory: str | os.PathLike[str],
    *,
    name: str | None = None,
    seed: int = 0,
    config: Mapping[str, Any] | None = None,
    probe_every: int | None = None,
    stop_on_nan: bool = True,
    resume: bool = False,
) -> "WatchedRun":
    """Probe a model's attention while your own loop trains it, and write a run that `vitmask compare` reads.

    Use it as `with watch(...) as run:`, on every rank or on rank 0 alone. It changes no training bit.

    Args:
        model: Any module. Its attention may be torch's SDPA, written out by hand, or swapped. It may be
            wrapped in DDP or compiled.
        directory: Where the run is written.
        name: The backend's name in reports; by default the directory's, less a final `-SEED`.
        seed: Runs are paired by it. It only names the seed that your loop uses.
        config: Your settings, such as `{"lr": 1e-3}`. Runs that differ in these are meant to.
        probe_every: Steps between probes. By default a hundredth of the steps so far, and at least 50.
        stop_on_nan: Raise `NonFiniteError` at a NaN, before the optimiser takes it in. Otherwise, warn.
        resume: Go on with the run in the directory, which must have the same name, seed and config. What it
            logged from your first `step=` on is dropped.
    """
    if not isinstance(model, nn.Module) or (weight := next(model.parameters(), None)) is None:
        raise ConfigError(f"watch takes an nn.Module with parameters, and got a {type(model).__name__}.")
    if probe_every is not None and probe_every < 1:
        raise ConfigError(f"probe_every={probe_every} is not a number of steps. Give 1 or more.")
    config = json.loads(json.dumps(dict(config or {}), default=_as_text))
    if taken := {"seed", "attention"} & config.keys():
        raise ConfigError(f"watch's config cannot hold `{min(taken)}`. Give name= and seed= to watch itself.")
    name = str(name or re.sub(rf"[-_](seed)?{seed}$", "", Path(directory).absolute().name))
    record = {
        "kind": "watch",
        "backend": name,
        "command": ["python", *sys.orig_argv[1:]],
        "config": config | {"seed": _whole(seed, "seed"), "attention": {"name": "custom", "label": name}},
        "precision": "32",
        "model": {"name": type(unwrapped(model)).__name__},
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "steps": 0,
    }
    recorder = Recorder(RunDirectory(Path(directory)), record, weight.device, *_rank_and_world())
    return WatchedRun(model, recorder, probe_every, stop_on_nan, resume)


class WatchedRun:
    """The value of a `watch` block. It follows the loop through hooks, and tells the recorder what is due."""

    def __init__(
        self, model: nn.Module, recorder: Recorder, probe_every: int | None, stop_on_nan: bool, resume: bool
    ) -> None:
        self.model, self.recorder, self.step = model, recorder, 0
        self.probe_every, self.stop_on_nan, self.resume = probe_every, stop_on_nan, resume
        self._parameters = list(model.parameters())  # walking the modules at every step would cost 1%
        self._hook = LastPassHook(self._parameters[0].device)
        self._first_buffers = {buffer: buffer.clone() for buffer in model.buffers()}
        self._unread: list[Row] = []  # rows whose tensors may still be on their way
        self._numbered: Pass | None = None  # the pass that `step` belongs to
        self._checked: Pass | None = None  # the last whose gradients were checked
        self._probe_images: int | None = _FIRST_IMAGES  # None for the whole batch
        self._last_probe, self._next_probe = -1, 0
        self._updates = self._last_loss_step = 0  # the optimiser steps that were seen, and the last logged
        self._offset = 0  # what is added to `step=`, once that has begun again
        self._optimizer: tuple[str, list[list[Any]]] | None = None  # its class, and each group's settings
        self._resumption: Resumption | None = None  # until the first step shows where the loop goes on
        self._is_open = self._checks_gradients = False

    def __enter__(self) -> Self:
        self._stack = ExitStack()
        self._stack.enter_context(self.recording(self.model))
        self._checks_gradients = True
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)

    @contextmanager
    def recording(self, *modules: nn.Module) -> Iterator[None]:
        """A block during which the directory is open, and the passes of these modules are remembered."""
        with ExitStack() as stack:
            if self.recorder.writes:
                claim = claimed(self.recorder, unwrapped(self.model), resume=self.resume)
                self._resumption = stack.enter_context(claim)
                (self.recorder.files.path / _ORIGIN_FILE).unlink(missing_ok=True)
            if earlier := self._resumption:
                self.step = self.step or earlier.step  # so that without `step=`, nothing is rewound
                self._last_loss_step = earlier.step if earlier.counts_anew else 0
            stack.enter_context(self.recorder.running())
            stack.enter_context(register_optimizer_step_pre_hook(self._on_optimizer_step))
            for module in modules:
                stack.enter_context(module.register_forward_hook(self._hook, with_kwargs=True))
            self._is_open = True
            try:
                yield
                self._read(is_last=True)
                self._probe_if_due(is_last=True)
                if self._hook.latest is None and self.recorder.writes and not self._resumption:
                    self.recorder.record["probe_error"] = _NO_PASS
                    warn(_NO_PASS)
            finally:
                self._is_open = False
                with suppress(Exception):  # rows are left only after an error, which nothing may hide
                    self._read(is_last=True)
                self.recorder.record["steps"] = self._resumption.step if self._resumption else self.step

    def log(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Record numbers or one-element tensors.

        Args:
            metrics: `compare` reads `train/loss`, `val/top1` in percent, `val/loss` and `val/count`.
            step: How many optimiser steps are done; by default, as many as were seen. A count that begins
                again, as with each epoch, is carried on.
        """
        if not self._is_open:
            raise RunError("This run is not open. Call run.log inside the block `with watch(...) as run:`.")
        self._read()
        if step is not None:
            step = self._follow(_whole(step, "step"), is_loss="train/loss" in metrics)
        self._number_pass()
        values = {str(key): _scalar(key, value) for key, value in metrics.items()}
        step = self.step if step is None else step
        if self._resumption and self._hook.latest:  # only a step of training shows where the loop goes on
            self._resumption.go_on_at(step)
            self._resumption, self._unread = None, [row for row in self._unread if row["step"] <= step]
        self._unread.append(values | {"step": step})
        if not any(isinstance(value, Tensor) for value in values.values()):
            self._read()
        self._probe_if_due()
        if (speed := self.recorder.speed).is_due(self.step):
            images, self._hook.images = self._hook.images, 0
            if speed.first_step and images:  # the first steps warm up
                self.recorder.log_speed(self.step, images * self.recorder.world)
            speed.restart(self.step)

    def before_optimizer_step(self, *, may_overflow: bool = False) -> None:
        """Check the gradients, and probe while the weights are still those of the pass."""
        if self._hook.latest is self._checked:
            return
        self._checked, self._updates = self._hook.latest, self._updates + 1
        self._number_pass()
        gradients = [] if may_overflow else [parameter.grad for parameter in self._parameters]
        is_finite = _are_finite([grad for grad in gradients if grad is not None and not grad.is_sparse])
        self._read()
        if not is_finite:
            self._diagnose("gradient", self.step)
        self._probe_if_due()

    @torch.compiler.disable
    def _on_optimizer_step(self, optimizer: Optimizer, *hook: Any) -> None:
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        if any(id(parameter) in held for parameter in self._parameters):
            kind, groups = type(optimizer).__name__, optimizer.param_groups
            self._optimizer = kind, [[group.get(key) for key in _HYPERPARAMETERS] for group in groups]
            if not self.recorder.record.get("optimizer"):
                settings = {key: optimizer.defaults.get(key) for key in ("lr", "weight_decay")}
                self.recorder.record["optimizer"] = f"{kind} {settings}"
            if self._checks_gradients:
                # A gradient scaler tells a fused optimiser to skip an overflow, and calls no other at one.
                self.before_optimizer_step(may_overflow=hasattr(optimizer, "found_inf"))

    def _follow(self, given: int, *, is_loss: bool) -> int:
        """The run's step for one that the loop gives. Whatever the loop counts, the probes go on."""
        step = given + self._offset
        if is_loss and step < self._last_loss_step:
            self._number_pass()
            step = max(self.step, self._last_loss_step + 1)
            self._offset = step - given
            self.recorder.update(step_offset=self._offset)
        if is_loss:
            self._last_loss_step = step
        if is_loss or step >= self.step:
            self.step, self._numbered = max(step, self._updates - 1), self._hook.latest  # it may count from 0
        return step

    def _number_pass(self) -> None:
        if self._hook.latest is not self._numbered:
            self.step, self._numbered = self.step + 1, self._hook.latest

    def _read(self, *, is_last: bool = False) -> None:
        """Write the waiting rows. On a GPU they wait until the host has to, to check the gradients."""
        if self._resumption and not is_last:
            return
        rows, self._unread = self._unread, []
        rows = [{key: v.item() if isinstance(v, Tensor) else v for key, v in row.items()} for row in rows]
        self.recorder.log(rows)
        for row in rows:
            if not math.isfinite(row.get("train/loss", 0)):
                self._diagnose("loss", row["step"])

    def _probe_if_due(self, *, is_last: bool = False) -> None:
        """It never raises: a probe must not cost anyone their training."""
        recorder, step = self.recorder, self.step
        is_due = step > self._last_probe and (step >= self._next_probe or is_last)
        can_probe = recorder.writes and not self._resumption and "probe_error" not in recorder.record
        if not (is_due and can_probe and self._hook.latest):
            return
        unit, is_first = self.probe_every or MIN_PROBE_INTERVAL, self._last_probe < 0
        self._last_probe = step
        self._next_probe = step - step % unit + (self.probe_every or max(unit, step // 100))
        try:
            with self._hook.replaying():
                sites = self._probe()
                if is_first:
                    self._describe_model(self._hook.latest, sites)
        except Exception as error:
            recorder.record["probe_error"] = Failure.of(error).message
            warn(f"vitmask cannot probe this model, so it only logs. {recorder.record['probe_error']}")
            return
        if self._probe_images and sites:
            self._probe_images = -(-TOKENS // max(int(site["tokens"] or 1) for site in sites.values()))

    def _probe(self) -> dict[str, Measurement]:
        whole = self._hook.replay()
        # Nothing else shows that two loops take the same batches, and follow the same schedule.
        about = {
            "batch": sum(each.float().square().sum().item() for each in tensors_in(whole.inputs)),
            "optimizer": self._optimizer and _described(*self._optimizer),
        }
        if self._probe_images:
            with suppress(Exception):
                return self.recorder.probe(self.step, self._hook.replay(self._probe_images), **about)
            self._probe_images = None  # an input that looked like a batch was none
        return self.recorder.probe(self.step, whole, **about)

    def _describe_model(self, first: Pass, sites: dict[str, Measurement]) -> None:
        """Record what only a pass can show."""
        unreached = unreached_sites(unwrapped(first.module), sites)
        if not sites:
            warn(_NO_SITES)
        elif unreached:
            warn(f"Probes cannot reach {some_of(unreached)}. Test that attention with diff_models.")
        kernel = " and ".join(sorted({str(site["kernel"]) for site in sites.values()}))
        with ExitStack() as stack:
            while self._first_buffers:  # the pass has moved the statistics of any batch norm
                buffer, before = self._first_buffers.popitem()
                stack.callback(setattr, buffer, "data", buffer.data)
                buffer.data = before.to(buffer)
            if not self.recorder.record.get("start"):
                self.recorder.note_start(self._hook.replay(self._probe_images))
                self.recorder.record["start"]["gradient"] = self._hook.gradient_by_image()
        self.recorder.update(
            flops=count_flops(self._hook.replay(1)),
            precision=_PRECISIONS.get(first.dtype) or _PRECISIONS.get(self._parameters[0].dtype, "32"),
            compiled=self._hook.was_compiled or any(map(is_compiled, first.module.modules())),
            attention={"kernel": kernel, "sites": list(sites), "unreached": unreached},
        )

    def _diagnose(self, what: str, step: int) -> None:
        if self.recorder.record.get("non_finite") and not self._resumption:
            return
        with self._hook.replaying():
            replays = (self._hook.replay() for latest in [self._hook.latest] if latest)
            error = self.recorder.diagnose(what, step, replays, self._gather_by_file)
        if self.stop_on_nan:
            self.recorder.update(status="failed")  # at once, since torchrun may kill this rank
            raise error
        warn(str(error))

    def _gather_by_file(self, own: Origin | None) -> list[Origin | None]:
        """A NaN's origin on any rank. A collective would hang where only one rank is watched."""
        file = self.recorder.files.path / _ORIGIN_FILE
        if own and self.recorder.world > 1:
            with suppress(OSError), atomic_write(file) as shared:
                shared.write(json.dumps(own).encode())
            time.sleep(0.5 * bool(self.recorder.rank))  # torchrun ends rank 0 once another rank has raised
        deadline = time.monotonic() + _SECONDS_FOR_OTHER_RANKS
        while not own and self.recorder.world > 1 and time.monotonic() < deadline:
            with suppress(OSError):
                return [Origin(*json.loads(file.read_bytes()))]
            time.sleep(0.02)
        return [own]


def _rank_and_world() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def _as_text(value: Any) -> str:
    """A config's value that JSON lacks, in words that are the same in every process."""
    return re.sub(r" at 0x[0-9a-f]+", "", str(sorted(map(str, value)) if isinstance(value, set) else value))


def _described(optimizer: str, groups: list[list[Any]]) -> str:
    """The optimiser and its distinct settings, however the parameters are grouped."""
    return " ".join([optimizer, *sorted(set(map(str, groups)))])


def _are_finite(gradients: list[Tensor]) -> bool:
    if not gradients:
        return True
    if gradients[0].is_cpu:  # where a norm of each would cost a small model 1% of its step
        with suppress(RuntimeError):  # some are elsewhere, or complex
            return all_finite_on_cpu(gradients)
    total = torch.nn.utils.get_total_norm(gradients)  # which can overflow
    return bool(total.isfinite()) or all(gradient.isfinite().all() for gradient in gradients)


def _whole(number: Any, name: str) -> int:
    with suppress(TypeError):
        if (whole := operator.index(number)) >= 0:
            return whole
    raise ConfigError(f"{name}={number!r} is not valid. Give a whole number, from 0.")


def _scalar(key: str, value: Any) -> float | Tensor:
    """A tensor on an accelerator is left there, so that the host need not wait for it."""
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.item() if value.is_cpu else value.detach().clone()
    if not isinstance(value, str | Tensor) and key != "step":
        with suppress(TypeError):
            return value if type(value) is int else float(value)
    what = "Give the step as step=" if key == "step" else "Log one number, such as its mean"
    raise ConfigError(f"run.log cannot take `{key}`, a {type(value).__name__}. {what}.")
