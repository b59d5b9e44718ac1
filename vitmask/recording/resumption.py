"""Going on with a watched run: only with the same one, and losing nothing that is not trained again."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from vitmask.errors import RunError
from vitmask.recording.recorder import Recorder
from vitmask.recording.replay import digest_of, own_state
from vitmask.redaction import without_secrets
from vitmask.runs.directory import Record
from vitmask.settings.keys import differing_keys, flatten

_SEEN_IN_A_PASS = ("data", "attention", "precision", "compiled", "optimizer", "flops")
_PROGRESS = ("steps", "step_offset", "result", "validated_step", "non_finite", "probe_seconds")


class Resumption:
    """The earlier part of a watched run, which is left as it is until the loop shows where it goes on.

    Attributes:
        step: The last step of that part.
        counts_anew: Whether the loop's `step=` began again in that part, and so marks no place in the log.
    """

    def __init__(self, recorder: Recorder, earlier: Record, model: nn.Module) -> None:
        self.recorder, self.earlier, self.has_gone_on = recorder, earlier, False
        self._logged = [row["step"] for row in recorder.files.metrics.read()]
        self.step = max([earlier["steps"] or 0, *self._logged])
        first_weights = (earlier["start"] or {}).get("weights")
        self._may_start_over = first_weights in (None, digest_of(own_state(model).values()))
        self.counts_anew = bool(earlier["step_offset"]) and not self._may_start_over
        recorder.go_on_from(earlier, *_SEEN_IN_A_PASS, *_PROGRESS)

    def go_on_at(self, step: int) -> None:
        """Drop what was logged from `step` on."""
        first = next((logged for logged in self._logged if logged), step - 1)
        if step <= first and not self._may_start_over:
            raise RunError(
                f"step={step} would replace the whole log in {self.recorder.files.path}, but the model does "
                "not have that run's first weights. To go on with it, give step= the steps done in all, or "
                "leave it out. For a new run, choose another directory."
            )
        if step <= max(self._logged, default=-1):
            self.recorder.rewind(step)
        record, nan = self.recorder.record, self.earlier["non_finite"]
        if nan and nan is record["non_finite"] and nan["step"] >= step:
            record["non_finite"] = None
        self.has_gone_on = True


@contextmanager
def claimed(recorder: Recorder, model: nn.Module, *, resume: bool) -> Iterator[Resumption | None]:
    """A block during which the directory is this run's. Its value is the earlier part, if there is one."""
    files = recorder.files
    with files.locked():
        if not files.record_file.exists() and not files.metrics.path.exists():
            yield None
            return
        if not resume or (earlier := files.read())["kind"] != "watch":
            raise RunError(
                f"{files.path} holds a run already. Choose another directory, or delete that one. "
                "To go on with a watched run, pass resume=True."
            )
        old, new = _identity(earlier), _identity(recorder.record)
        if keys := differing_keys(old, new):
            changes = [f"{key} was {old.get(key)} and is now {new.get(key)}" for key in keys]
            remedy = "Give watch the same to go on with it, or choose another directory."
            raise RunError("\n  ".join([f"{files.path} holds a different run:", *changes]) + f"\n{remedy}")
        resumption = Resumption(recorder, earlier, model)
        try:
            yield resumption
        except BaseException:
            if earlier["status"] == "finished" and not resumption.has_gone_on:
                files.write(earlier)  # it is no less finished for an attempt that added nothing
            raise


def _identity(record: Record) -> dict[str, Any]:
    config = without_secrets(record["config"])
    seed, name = config.pop("seed"), config.pop("attention")["label"]
    return {"name": name, "seed": seed} | flatten({"config": config})
