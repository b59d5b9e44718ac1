"""Where a watched run's NaN came from, whichever rank held the batch."""

import json
import time
from contextlib import suppress
from pathlib import Path

from vitmask.atomic import atomic_write
from vitmask.failures import Failure
from vitmask.watching.recorder import Recorder
from vitmask.watching.replay import Replay

ORIGIN_FILE = "non-finite.json"
_SECONDS_FOR_OTHER_RANKS = 10
_NOT_REPEATED = (
    "The last batch was finite when run again in eval mode, so look at the loss, at dropout, or at an "
    "earlier batch of the step."
)


def origin_on_any_rank(recorder: Recorder, folder: Path, rank: int, world: int) -> tuple[str | None, str]:
    """The module, and an explanation.

    Ranks tell each other through a file. A collective would hang where only one of them is watched.
    """
    try:
        origin = recorder.latest and Replay.of(recorder.latest, recorder.gradient).locate_non_finite()
    except Exception as error:
        return None, f"It could not be traced. {Failure.of(error).message}"
    if origin and world > 1:
        origin = origin._replace(explanation=f"Rank {rank} held the batch. {origin.explanation}")
        with suppress(OSError), atomic_write(folder / ORIGIN_FILE) as file:
            file.write(json.dumps(origin).encode())
        time.sleep(0.5 * bool(rank))  # torchrun ends rank 0 as soon as another rank has raised
    deadline = time.monotonic() + _SECONDS_FOR_OTHER_RANKS
    while not origin and world > 1 and time.monotonic() < deadline:
        with suppress(OSError):
            return tuple(json.loads((folder / ORIGIN_FILE).read_bytes()))
        time.sleep(0.02)
    return origin or (None, _NOT_REPEATED)
