"""Read weights, and what comes with them. Nothing here runs pickled code."""

import argparse
import errno
import pickle
import re
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from vitmask.errors import WeightsError
from vitmask.models import hugging_face
from vitmask.models.hub import find_weights
from vitmask.terminal import some_of

CHECKPOINT_FORMAT = 1
CLASSIFIER = re.compile(r"(head|head_dist|head\.fc|heads\.head|fc|classifier)\.(weight|bias)")
_INNER_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_PREPROCESSING = ("mean", "std", "interpolation", "crop_pct")
_NOT_THE_FILES_FAULT = (errno.EACCES, errno.EIO, errno.ENOMEM, errno.ESTALE)


class DamagedWeightsError(WeightsError):
    """The file is gone, or was read and is not what it should be."""


@dataclass(frozen=True)
class Weights:
    """A state dict, and whatever its source says about the model that it belongs to."""

    source: str
    state: dict[str, Tensor]
    design: dict[str, Any] = field(default_factory=dict)  # model settings that rebuild the architecture
    required: dict[str, Any] = field(default_factory=dict)  # those that hold whichever model is named
    heads: int | None = None  # no tensor's shape shows it
    preprocessing: dict[str, Any] = field(default_factory=dict)
    classes: list[str] | None = None  # one name for each of the classifier's outputs
    hugging_face: bool = False  # if so, the name in `design` is only a base to build on
    attention: dict[str, Any] | None = None  # the settings of the backend that they were trained with
    unused: list[str] = field(default_factory=list)  # keys of the source that no classifier has a use for

    @property
    def outputs(self) -> int | None:
        """The number of classes; None if there is no classifier."""
        found = next((len(tensor) for key, tensor in self.state.items() if CLASSIFIER.fullmatch(key)), None)
        return found or (len(self.classes or ()) if "_target_" in self.design else None)


def read_weights(source: str, *, use_ema: bool = False) -> Weights:
    """`source` is a file, a folder, a run directory, a Hub id or a timm name with its tag."""
    file, documents = find_weights(source)
    content = read_tensors(file)
    if "vitmask" in content:
        return from_checkpoint(content, source, use_ema=use_ema)
    state = _state_in(content, source, use_ema)
    config = documents.get("config.json", {})
    if "model_type" in config or hugging_face.is_vit(state):
        state, unused = hugging_face.split_off_unused(state)
        weights = Weights(
            source,
            hugging_face.to_timm(state),
            *hugging_face.design(config, source),
            heads=config.get("num_attention_heads"),
            preprocessing=hugging_face.preprocessing(documents.get("preprocessor_config.json", {})),
            hugging_face=True,
            unused=unused,
        )
        return _with_classes(weights, hugging_face.class_names(config.get("id2label")))
    if "architecture" not in config:
        return Weights(source, state)
    stated = config.get("pretrained_cfg", config)
    design = {"name": config["architecture"], **config.get("model_args", {})}
    preprocessing = {key: stated[key] for key in _PREPROCESSING if key in stated}
    preprocessing["squash"] = stated.get("crop_mode") == "squash"
    names = config.get("label_names") or config.get("labels")  # the second is timm's earlier key
    names = hugging_face.class_names(names) if isinstance(names, dict) else names
    return _with_classes(Weights(source, state, design, preprocessing=preprocessing), names)


def _with_classes(weights: Weights, names: list[str] | None) -> Weights:
    if not names or weights.outputs is None:
        return weights
    if len(names) != weights.outputs:
        raise WeightsError(
            f"The config.json of {weights.source} names {len(names):,} classes, and its classifier has "
            f"{weights.outputs:,} outputs. Correct the names, or remove them."
        )
    return replace(weights, classes=list(map(str, names)))


def from_checkpoint(checkpoint: dict[str, Any], source: str, *, use_ema: bool = False) -> Weights:
    if checkpoint["format"] > CHECKPOINT_FORMAT:
        raise WeightsError(
            f"{source} has checkpoint format {checkpoint['format']}, and this vitmask reads up to "
            f"{CHECKPOINT_FORMAT}. Upgrade vitmask."
        )
    about = checkpoint["vitmask"]
    required = {key: value for key, value in about["design"].items() if key in ("norm_eps", "act_layer")}
    state = _state_in(checkpoint, source, use_ema)
    return Weights(
        source,
        state,
        about["design"],
        required,
        about["heads"],
        about["preprocessing"],
        about["classes"],
        attention=about.get("attention"),
    )


def read_tensors(file: Path) -> dict[str, Any]:
    try:
        if file.suffix == ".safetensors":
            return dict(safetensors.torch.load_file(file))
        _require_checksums(file)
        with torch.serialization.safe_globals([argparse.Namespace]):  # timm's train script saves one
            content = torch.load(file, map_location="cpu", weights_only=True)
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
    return content


def _require_checksums(file: Path) -> None:
    """torch.load ignores those of the zip. torch.save can be told to write none."""
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            if any(member.CRC for member in archive.infolist()) and (name := archive.testzip()):
                raise ValueError(f"the checksum of {name} is wrong")


def _state_in(content: dict[str, Any], source: str, use_ema: bool) -> dict[str, Tensor]:
    keys = ("state_dict_ema", "model_ema") if use_ema else ("state_dict", "model")
    state = next(
        (content[key] for key in keys if isinstance(content.get(key), dict)), None if use_ema else content
    )
    if state is None:
        raise WeightsError(f"{source} has no averaged weights. Leave out model.use_ema.")
    if not state or not all(isinstance(value, Tensor) for value in state.values()):
        raise WeightsError(f"Found no weights in {source}. Save them at the top level or under `state_dict`.")
    return dict(zip(unwrapped(state), state.values(), strict=True))


def unwrapped(keys: Iterable[str]) -> list[str]:
    """Without what torch.compile and checkpointing add anywhere, and DDP or a Lightning module in front."""
    names = [_INNER_WRAPPERS.sub("", key) for key in keys]
    while names and any(all(name.startswith(outer) for name in names) for outer in ("module.", "model.")):
        names = [name.partition(".")[2] for name in names]
    return names
