"""Read a checkpoint or any other file of tensors, without running pickled code."""

import argparse
import errno
import math
import pickle
import zipfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from vitmask.attention.sites import BACKEND
from vitmask.errors import WeightsError
from vitmask.runs.upgrade import upgrade_attention, upgrade_model
from vitmask.terminal import some_of

CHECKPOINT_FORMAT = 2
_NOT_THE_FILES_FAULT = (errno.EACCES, errno.EIO, errno.ENOMEM, errno.ESTALE)


class DamagedWeightsError(WeightsError):
    """The file is gone, or was read and is not what it should be."""


def read_checkpoint(file: Path) -> dict[str, Any]:
    """The file's content, on the CPU. One that vitmask wrote has the key `vitmask`, and is upgraded."""
    try:
        content = safetensors.torch.load_file(file) if file.suffix == ".safetensors" else _torch_load(file)
    except pickle.UnpicklingError:
        raise DamagedWeightsError(
            f"{file} is not plain tensors, and loading other pickled objects could run code. If you trust "
            "it, load it yourself and save its state_dict with torch.save or safetensors."
        ) from None
    except Exception as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None) in _NOT_THE_FILES_FAULT:
            raise WeightsError(
                f"{file} cannot be read now ({error!r:.200}). Mend that and try again, or move the file away."
            ) from None
        others = sorted(other.name for other in file.parent.glob("*.ckpt") if other != file)
        raise DamagedWeightsError(
            f"{file} is damaged or is not a weights file ({error!r:.200}). Copy it again"
            + (f", or name another file of that folder: {some_of(others)}." if others else ".")
        ) from None
    if not isinstance(content, dict):
        raise WeightsError(f"{file} holds a {type(content).__name__}. Save model.state_dict() instead.")
    return upgrade_checkpoint(content, file) if "vitmask" in content else content


def upgrade_checkpoint(checkpoint: dict[str, Any], file: Path) -> dict[str, Any]:
    """A checkpoint of any release, with all of today's keys. None stands for what it did not record."""
    if checkpoint["format"] > CHECKPOINT_FORMAT:
        raise WeightsError(
            f"{file} has checkpoint format {checkpoint['format']}, and this vitmask reads up to "
            f"{CHECKPOINT_FORMAT}. Upgrade vitmask."
        )
    if checkpoint["format"] == CHECKPOINT_FORMAT:
        return checkpoint
    # The first release wrote format 1 without these keys.
    about: dict[str, Any] = {"attention": None, "held_out": None, **checkpoint["vitmask"]}
    about["preprocessing"] = {"size": None, "prepared": False, **about["preprocessing"]}
    checkpoint = {"callbacks": None, "stop_requested": False, **checkpoint, "vitmask": about}

    about["attention"] = about["attention"] and upgrade_attention(about["attention"])
    about["design"] = upgrade_model(about["design"])
    about["progress"] = [checkpoint["step"], max(checkpoint["step"], 1)]  # the run's length was not stored
    # A backend's layer with "gate" in its name took no weight decay.
    gates = [key for key in checkpoint["state_dict"] if "gate" in key.partition(f"{BACKEND}.")[2]]
    if gates and "optimizer" in checkpoint:
        checkpoint["optimizer"]["param_groups"][0]["undecayed"] = gates
    # Its average began at the first weights, and goes on uncorrected.
    unrecorded = {"groups": None, "switches": None, "logged": None, "ema_steps": math.inf}
    return checkpoint | unrecorded | {"format": CHECKPOINT_FORMAT}


def trained_attention(file: Path) -> dict[str, Any] | None:
    """The `attention` settings that a file of weights was trained with, if it records them."""
    content = {} if file.suffix == ".safetensors" else read_checkpoint(file)
    return content["vitmask"]["attention"] if "vitmask" in content else None


def _torch_load(file: Path) -> Any:
    if zipfile.is_zipfile(file):  # torch.load ignores its checksums, and torch.save can be told to write none
        with zipfile.ZipFile(file) as archive:
            if any(member.CRC for member in archive.infolist()) and (name := archive.testzip()):
                raise ValueError(f"the checksum of {name} is wrong")
    with torch.serialization.safe_globals([argparse.Namespace]):  # timm's train script saves one
        return torch.load(file, map_location="cpu", weights_only=True)
