"""`watch` and `WatchedRun`: what happens at each step of someone else's loop."""

import math
import operator
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import psutil
import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from vitmask.errors import ConfigError, NonFiniteError, RunError
from vitmask.failures import Failure
from vitmask.numerics._compat import all_finite_on_cpu
from vitmask.runs.directory import RunDirectory
from vitmask.runs.logs import Row
from vitmask.terminal import warn
from vitmask.watching.diagnosis import ORIGIN_FILE, origin_on_any_rank
from vitmask.watching.prober import Prober
from vitmask.watching.record import new_record, rank_and_world
from vitmask.watching.recorder import Pass, Recorder, unwrapped

_SPEED_EVERY = 10
_NO_PASS = (
    "watch saw no training pass of the model. Call it as model(...), not model.forward(...), and enter watch "
    "before a compiled model first runs."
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
        model: Any module that calls torch's SDPA, or that `swap_attention` has changed. It may be wrapped in
            DDP or compiled.
        directory: Where the run is written.
        name: The backend's name in reports; by default the directory's, less a final `-SEED`.
        seed: Runs are paired by it. It only names the seed that your loop uses.
        config: Your settings, such as `{"lr": 1e-3}`. Runs are compared only where these agree.
        probe_every: Steps between probes. By default a hundredth of the steps so far, and at least 50.
        stop_on_nan: Raise `NonFiniteError` at a NaN, before the optimiser takes it in. Otherwise, warn.
        resume: Go on in a directory that holds a run, dropping what it logged from your first step on.
    """
    if not isinstance(model, nn.Module) or next(model.parameters(), None) is None:
        raise ConfigError(f"watch takes an nn.Module with parameters, and got a {type(model).__name__}.")
    if probe_every is not None and probe_every < 1:
        raise ConfigError(f"probe_every={probe_every} is not a number of steps. Give 1 or more.")
    inner = unwrapped(model)
    name = name or re.sub(rf"[-_](seed)?{seed}$", "", Path(directory).absolute().name)
    record = new_record(inner, str(name), _whole(seed, "seed"), config or {})
    return WatchedRun(model, RunDirectory(Path(directory)), record, probe_every, stop_on_nan, resume)


class WatchedRun:
    """The run of a `watch` block. Rank 0 writes and probes, and every rank traces its own NaN."""

    def __init__(
        self,
        model: nn.Module,
        files: RunDirectory,
        record: dict[str, Any],
        probe_every: int | None,
        stop_on_nan: bool,
        resume: bool,
    ) -> None:
        self.model, self.files, self.record = model, files, record
        self.stop_on_nan, self.resume = stop_on_nan, resume
        self.prober = Prober(model, files, record, probe_every)
        self.step, (self.rank, self.world) = 0, rank_and_world()
        self.recorder = Recorder(next(model.parameters()).device)
        self._parameters = list(model.parameters())  # walking the modules at every step would cost 1%
        self._stack = ExitStack()
        self._unread: list[Row] = []  # rows whose tensors may still be on their way
        self._numbered: Pass | None = None  # the pass that `step` belongs to
        self._checked: Pass | None = None
        self._timed = 0, 0, time.perf_counter()  # the step, the images and the time of the last speed row
        self._must_rewind = self._is_open = False

    def __enter__(self) -> Self:
        self.start(self.model)
        self._stack.enter_context(register_optimizer_step_pre_hook(self._on_optimizer_step))
        return self

    def start(self, *modules: nn.Module) -> None:
        """Open the directory, and record the passes of these modules."""
        with ExitStack() as stack:
            if self.rank == 0:
                stack.enter_context(self.files.locked())
                self._claim_directory()
            for module in modules:
                stack.enter_context(module.register_forward_hook(self.recorder, with_kwargs=True))
            self._stack, self._is_open = stack.pop_all(), True
        self._started = time.perf_counter()

    def log(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Record numbers or one-element tensors.

        Args:
            metrics: `compare` reads `train/loss`, `val/top1` in percent, `val/loss` and `val/count`.
            step: How many optimiser steps are done; by default, as many as were seen.
        """
        if not self._is_open:
            raise RunError("This run is not open. Call run.log inside the block `with watch(...) as run:`.")
        self._read()
        if step is not None and ((step := _whole(step, "step")) >= self.step or "train/loss" in metrics):
            self.step, self._numbered = step, self.recorder.latest
        self._number_pass()
        values = {str(key): _scalar(key, value) for key, value in metrics.items()}
        self._unread.append(values | {"step": self.step if step is None else step})
        if not any(isinstance(value, Tensor) for value in values.values()):
            self._read()
        self._probe_if_due()
        self._note_speed()

    def before_optimizer_step(self, *, may_overflow: bool = False) -> None:
        """Check the gradients, and probe while the weights are still those of the pass."""
        if self.recorder.latest is self._checked:
            return
        self._checked = self.recorder.latest
        self._number_pass()
        gradients = [] if may_overflow else [parameter.grad for parameter in self._parameters]
        is_finite = _are_finite([grad for grad in gradients if grad is not None and not grad.is_sparse])
        self._read()
        if not is_finite:
            self._diagnose("gradient", self.step)
        self._probe_if_due()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None:
                self._read()
                self._probe_if_due(is_last=True)
        except BaseException as late:
            error = late
            raise
        finally:
            with self._stack:
                self._finish(error)

    @torch.compiler.disable
    def _on_optimizer_step(self, optimizer: Optimizer, *hook: Any) -> None:
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        if any(id(parameter) in held for parameter in self._parameters):
            if "optimizer" not in self.record:
                settings = {key: optimizer.defaults.get(key) for key in ("lr", "weight_decay")}
                self.record["optimizer"] = f"{type(optimizer).__name__} {settings}"
            # A gradient scaler tells a fused optimiser to skip an overflow, and calls no other at one.
            self.before_optimizer_step(may_overflow=hasattr(optimizer, "found_inf"))

    def _claim_directory(self) -> None:
        files = self.files
        if files.record_file.exists() or files.metrics.path.exists():
            if not self.resume or (earlier := files.read()).get("kind") != "watch":
                raise RunError(
                    f"{files.path} holds a run already. Choose another directory, or delete that one. "
                    "To go on with a watched run, pass resume=True."
                )
            kept = ("id", "created", "start", "data", "result", "validated_step")
            self.record |= {key: earlier[key] for key in kept if key in earlier}
            self._must_rewind = True
        (files.path / ORIGIN_FILE).unlink(missing_ok=True)
        files.write(self.record)

    def _number_pass(self) -> None:
        if self.recorder.latest is not self._numbered:
            self.step, self._numbered = self.step + 1, self.recorder.latest

    def _read(self) -> None:
        """Write the waiting rows. On a GPU they wait until the host has to, to check the gradients."""
        rows, self._unread = self._unread, []
        rows = [{key: v.item() if isinstance(v, Tensor) else v for key, v in row.items()} for row in rows]
        if rows and self.rank == 0:
            if self._must_rewind:
                first, self._must_rewind = rows[0]["step"], False
                for log in (self.files.metrics, self.files.probes, self.files.speed):
                    log.rewind(lambda row: row["step"] < first)
            self.files.metrics.append(rows)
        for row in rows:
            if scores := {key: value for key, value in row.items() if key.startswith("val/")}:
                self.record["result"] = self.record.get("result", {}) | scores
                self.record |= {"validated_step": row["step"]} if "val/top1" in row else {}
            if not math.isfinite(row.get("train/loss", 0)):
                self._diagnose("loss", row["step"])

    def _probe_if_due(self, *, is_last: bool = False) -> None:
        can_probe = self.rank == 0 and not self._must_rewind and self.recorder.latest is not None
        if can_probe and self.prober.is_due(self.step, is_last=is_last):
            with self._paused():
                self.prober.run(self.step, self.recorder)

    def _note_speed(self) -> None:
        step, images, since = self._timed
        if self.rank or self.step - step < _SPEED_EVERY:
            return
        self._timed = self.step, self.recorder.images, time.perf_counter()
        if step and (done := self.recorder.images - images):  # the first steps warm up
            device = self.recorder.device
            held = (
                torch.cuda.max_memory_allocated(device)
                if device.type == "cuda"
                else psutil.Process().memory_info().rss
            )
            rate = done * self.world / (time.perf_counter() - since)
            self.files.speed.append(
                [{"step": self.step, "speed/images_per_second": rate, "speed/peak_memory_mb": held / 1e6}]
            )

    def _diagnose(self, what: str, step: int) -> None:
        if "non_finite" in self.record:
            return
        with self._paused():
            layer, explanation = origin_on_any_rank(self.recorder, self.files.path, self.rank, self.world)
        error = NonFiniteError(f"The {what} is not finite at step {step}. {explanation}", step, layer)
        self.record |= {"error": str(error), "non_finite": Failure.of(error).non_finite}
        if self.rank == 0:
            self.files.write(self.record | ({"status": "failed"} if self.stop_on_nan else {}))
        if self.stop_on_nan:
            raise error
        warn(str(error))

    def _finish(self, error: BaseException | None) -> None:
        self._is_open = False
        if self.rank:
            return
        ending = {"status": "finished"}
        if isinstance(error, KeyboardInterrupt | SystemExit):
            ending = {"status": "interrupted" if getattr(error, "code", 1) else "finished"}
        elif error is not None:
            ending = {"status": "failed", "error": self.record.get("error") or Failure.of(error).message}
        elif self.recorder.latest is None:
            self.record["probe_error"] = _NO_PASS
            warn(_NO_PASS)
        with suppress(*([Exception] if error else [])):  # nothing may hide the user's own error
            self._read()
            self.files.write(
                self.record | ending | {"steps": self.step, "seconds": time.perf_counter() - self._started}
            )

    @contextmanager
    def _paused(self) -> Iterator[None]:
        self.recorder.is_paused = True
        try:
            yield
        finally:
            self.recorder.is_paused = False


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
