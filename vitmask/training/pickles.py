"""The callbacks' state is a pickle, and so could run code. That of a run from elsewhere is checked first."""

import io
import pickle
from contextlib import suppress

import torch

from vitmask.errors import RunError
from vitmask.models.checkpoint import DamagedWeightsError, read_checkpoint
from vitmask.runs.directory import RunDirectory
from vitmask.runs.resuming import lies_where_trained


def require_harmless_pickles(run: RunDirectory) -> None:
    """It checks all checkpoints, since the run is one's own after this resume, and may go back to any."""
    for file in () if lies_where_trained(run) else run.checkpoints():
        try:
            with suppress(DamagedWeightsError):
                if (state := read_checkpoint(file).get("callbacks")) is not None:
                    torch.load(io.BytesIO(state.numpy().tobytes()), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise RunError(
                f"{run.path} was trained elsewhere, and its callbacks' state is a pickle that could run "
                "code. If you trust it, add checkpoint.trust_pickles=true"
            ) from None
