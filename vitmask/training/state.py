"""The training state in a checkpoint: with the seed, all that a run needs to go on."""

import io
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.utilities import move_data_to_device

from vitmask.models.weights import CHECKPOINT_FORMAT
from vitmask.training.module import ViTClassifier

State = dict[str, Any]


def training_state(trainer: Trainer, module: ViTClassifier) -> State:
    """On the CPU, so that it opens on a machine with no GPU."""
    state: State = {
        "format": CHECKPOINT_FORMAT,
        "step": trainer.global_step,
        "global_step": trainer.global_step,
    }
    state |= {"state_dict": module.model.state_dict(), "optimizer": module.optimizer.state_dict()}
    state |= {"state_dict_ema": module.ema.module.state_dict()} if module.ema else {}
    state |= {"scaler": trainer.scaler.state_dict()} if trainer.scaler else {}
    return move_data_to_device(state, "cpu")


def restore_training(trainer: Trainer, module: ViTClassifier, state: State) -> None:
    """The model has its weights already. What `state` lacks starts afresh, as it may under `from_run`."""
    if "optimizer" in state:
        module.optimizer.load_state_dict(state["optimizer"])
    if module.ema is not None:
        module.ema.module.load_state_dict(module.model.state_dict() | state.get("state_dict_ema", {}))
    if trainer.scaler is not None and "scaler" in state:
        trainer.scaler.load_state_dict(state["scaler"])


def callback_state(trainer: Any) -> torch.Tensor | None:
    """The callbacks' states and what they add to a checkpoint, pickled into a tensor of bytes.

    So they may hold anything, and the checkpoint still opens with `weights_only=True`.
    """
    given = _lightning_checkpoint(trainer)
    checkpoint = given | {
        "callbacks": {c.state_key: own for c in trainer.callbacks if (own := c.state_dict())}
    }
    for callback in trainer.callbacks:
        callback.on_save_checkpoint(trainer, trainer.lightning_module, checkpoint)
    added = {key: value for key, value in checkpoint.items() if value is not given.get(key)}
    if added == {"callbacks": {}}:
        return None
    torch.save(added, buffer := io.BytesIO())
    return torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8).clone()


def restore_callbacks(trainer: Any, pickled: torch.Tensor) -> None:
    """This unpickles, so it is only for resuming a run, which runs the code that its config names anyway."""
    added = torch.load(io.BytesIO(pickled.numpy().tobytes()), map_location="cpu", weights_only=False)
    checkpoint = _lightning_checkpoint(trainer) | added
    for callback in trainer.callbacks:
        callback.on_load_checkpoint(trainer, trainer.lightning_module, checkpoint)
        if callback.state_key in checkpoint["callbacks"]:
            callback.load_state_dict(checkpoint["callbacks"][callback.state_key])


def _lightning_checkpoint(trainer: Trainer) -> State:
    module = trainer.lightning_module
    return {
        "epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        "state_dict": module.state_dict(),
    }
