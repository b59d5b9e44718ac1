"""An exception as something to print, to store in run.json, and to send to another process."""

import errno
import re
import sys
import traceback
from dataclasses import dataclass
from typing import Any

from vitmask.errors import NonFiniteError, VitmaskError
from vitmask.redaction import redacted

_PLUMBING = ("/lightning/", "/hydra/", "/torch/nn/", "/torch/optim/", "/torch/utils/_", "/contextlib.py")
_DEAD_WORKER = re.compile(r"DataLoader worker \(pid.*?\) (is killed by signal: [\w ]+|exited unexpectedly)")


@dataclass(frozen=True)
class Failure:
    """What went wrong, in words for the user."""

    message: str
    traceback: str = ""  # only for errors that vitmask did not foresee, such as one in the user's function
    non_finite: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "message", redacted(self.message))  # only this process may know the secret

    @classmethod
    def of(cls, error: BaseException, where: str = "") -> "Failure":
        if isinstance(error, FailedElsewhere):
            return error.failure
        if isinstance(error, NonFiniteError):
            origin = {"step": error.step, "layer": error.module, "remedy": error.remedy}
            return cls(str(error), non_finite=origin)
        if isinstance(error, VitmaskError):
            return cls(str(error))
        for cause in (error, error.__context__):  # torch.save wraps it
            if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                return cls(
                    f"Cannot write: {cause.strerror}. What was saved is whole. Free some space and go on."
                )
        if isinstance(error, PermissionError | NotADirectoryError | FileExistsError) and error.filename:
            return cls(f"Cannot use {error.filename}: {error.strerror}. Check the path and its permissions.")
        if (torch := sys.modules.get("torch")) and isinstance(error, torch.OutOfMemoryError):
            return cls(
                f"The device ran out of memory{where}. Raise trainer.accumulate_grad_batches, which keeps "
                f"the batch size, or set model.grad_checkpointing=true.\n{error}"
            )
        frames = traceback.extract_tb(error.__traceback__)
        if death := _death_of_worker(error, frames):
            return cls(
                f"A loader worker{where} {death}. If nobody killed it, the machine or its /dev/shm may have "
                "run out of memory: lower data.workers. `vitmask resume` goes on from the last checkpoint."
            )
        shown = [frame for frame in frames[:-1] if not any(part in frame.filename for part in _PLUMBING)]
        lines = ["Traceback (most recent call last):\n", *traceback.format_list([*shown, *frames[-1:]][-12:])]
        return cls(f"{type(error).__name__}{where}: {error}", "".join(lines))


def _death_of_worker(error: BaseException, frames: traceback.StackSummary) -> str | None:
    """How a loader worker ended, if that is what torch's error means."""
    if isinstance(error, RuntimeError) and (death := _DEAD_WORKER.match(str(error))):
        return death[1].replace("is killed", "was killed")
    in_handover = any(frame.filename.endswith("torch/multiprocessing/reductions.py") for frame in frames)
    is_gone = isinstance(error, ConnectionError | EOFError | FileNotFoundError)
    return "was killed while it handed over a batch" if in_handover and is_gone else None


class FailedElsewhere(VitmaskError):
    """A failure that has already been described, perhaps in another process."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure

    def __str__(self) -> str:
        return self.failure.message
