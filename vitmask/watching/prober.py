"""`Prober`: probes a watched model when that is due, and writes probes.jsonl."""

import time

import torch
from torch import nn

from vitmask.failures import Failure
from vitmask.numerics.probes import TOKENS, Measurement
from vitmask.runs.directory import Record, RunDirectory
from vitmask.terminal import warn
from vitmask.watching.recorder import Recorder, is_compiled
from vitmask.watching.replay import Replay

_MIN_INTERVAL = 50
_FIRST_IMAGES = 8  # until it is known how many tokens one has
_PRECISIONS = {torch.bfloat16: "bf16-mixed", torch.float16: "16-mixed"}


class Prober:
    """It never raises: a probe must not cost anyone their training."""

    def __init__(self, model: nn.Module, files: RunDirectory, record: Record, every: int | None) -> None:
        self.files, self.record, self.every = files, record, every
        self._images: int | None = _FIRST_IMAGES  # None for the whole batch
        self._last, self._next = -1, 0
        self._first_buffers = {buffer: buffer.clone() for buffer in model.buffers()}

    def is_due(self, step: int, *, is_last: bool) -> bool:
        return step > self._last and (step >= self._next or is_last) and "probe_error" not in self.record

    def run(self, step: int, recorder: Recorder) -> None:
        assert recorder.latest is not None
        started, record, is_first = time.perf_counter(), self.record, self._last < 0
        unit = self.every or _MIN_INTERVAL
        self._last, self._next = step, step - step % unit + (self.every or max(unit, step // 100))
        try:
            replay = Replay.of(recorder.latest, recorder.gradient)
            sites = self._probe(replay)
        except Exception as error:
            record["probe_error"] = Failure.of(error).message
            warn(f"vitmask cannot probe this model, so it only logs. {record['probe_error']}")
            return
        if is_first and not sites:
            warn(
                "The model makes no call of scaled_dot_product_attention, so there is nothing to probe. "
                "diff_models tests attention that is written by hand."
            )
        self.files.probes.append([{"step": step, "sites": sites}])
        record["probe_seconds"] = record.get("probe_seconds", 0) + time.perf_counter() - started
        if is_first:
            weights = next(replay.model.parameters()).dtype
            record["precision"] = _PRECISIONS.get(replay.dtype) or _PRECISIONS.get(weights, "32")
            record["compiled"] = recorder.was_compiled or any(
                map(is_compiled, recorder.latest.module.modules())
            )
            record["attention"] = {
                "kernel": " and ".join(sorted({str(site["kernel"]) for site in sites.values()}))
            }
            self.files.write(record)

    def _probe(self, whole: Replay) -> dict[str, Measurement]:
        replay = whole.first(self._images) if self._images else whole
        try:
            sites = replay.probe()
        except Exception:
            if replay is whole:
                raise
            self._images = None  # an input that looked like a batch was none
            return self._probe(whole)
        if "start" not in self.record:
            self.record["start"] = replay.start(self._first_buffers)
            self.record["data"] = {"classes": self.record["start"].pop("classes")}
        self._first_buffers = {}
        if self._images and sites:
            self._images = -(-TOKENS // max(int(site["tokens"] or 1) for site in sites.values()))
        return sites
