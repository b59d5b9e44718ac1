"""Find weights and read what comes with them. Nothing here runs pickled code."""

import argparse
import json
import pickle
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from torch import Tensor

from vitmask.errors import WeightsError
from vitmask.models import hugging_face

CHECKPOINT_FORMAT = 1
CLASSIFIER = re.compile(r"(head|head_dist|head\.fc|heads\.head|fc|classifier)\.(weight|bias)")
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".tar", ".npz")
_PREPROCESSING = ("mean", "std", "interpolation", "crop_pct")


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

    @property
    def outputs(self) -> int | None:
        """The number of classes; None if there is no classifier."""
        found = next((len(tensor) for key, tensor in self.state.items() if CLASSIFIER.fullmatch(key)), None)
        return found or (len(self.classes or ()) if "_target_" in self.design else None)


def read_weights(source: str, *, use_ema: bool = False) -> Weights:
    """`source` is a file, a folder, a run directory, a Hub id or a timm name with its tag."""
    file, documents = _local(Path(source)) if Path(source).exists() else _from_hub(source)
    content = read_tensors(file)
    if "vitmask" in content:
        return from_checkpoint(content, source, use_ema=use_ema)
    state = _state_in(content, source, use_ema)
    config = documents.get("config.json", {})
    if "model_type" in config or any(key.startswith("vit.") for key in state):
        design, required = hugging_face.design(config, source)
        preprocessing = hugging_face.preprocessing(documents.get("preprocessor_config.json", {}))
        heads = config.get("num_attention_heads")
        return Weights(
            source, hugging_face.to_timm(state), design, required, heads, preprocessing, hugging_face=True
        )
    if "architecture" not in config:
        return Weights(source, state)
    stated = config.get("pretrained_cfg", config)
    design = {"name": config["architecture"], **config.get("model_args", {})}
    preprocessing = {key: stated[key] for key in _PREPROCESSING if key in stated}
    preprocessing["squash"] = stated.get("crop_mode") == "squash"
    return Weights(source, state, design, preprocessing=preprocessing, classes=config.get("label_names"))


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
        with torch.serialization.safe_globals([argparse.Namespace]):  # timm's train script saves one
            content = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise WeightsError(
            f"{file} is not plain tensors, and loading other pickled objects could run code. If you trust "
            "it, load it yourself and save its state_dict with torch.save or safetensors."
        ) from None
    except Exception as error:
        raise WeightsError(
            f"{file} is damaged or is not a weights file ({error!r:.200}). Copy it again."
        ) from None
    if not isinstance(content, dict):
        raise WeightsError(f"{file} holds a {type(content).__name__}. Save model.state_dict() instead.")
    return content


def _state_in(content: dict[str, Any], source: str, use_ema: bool) -> dict[str, Tensor]:
    keys = ("state_dict_ema", "model_ema") if use_ema else ("state_dict", "model")
    state = next(
        (content[key] for key in keys if isinstance(content.get(key), dict)), None if use_ema else content
    )
    if state is None:
        raise WeightsError(f"{source} has no averaged weights. Leave out model.use_ema.")
    if not state or not all(isinstance(value, Tensor) for value in state.values()):
        raise WeightsError(f"Found no weights in {source}. Save them at the top level or under `state_dict`.")
    for wrapper in ("module.", "_orig_mod.", "model."):  # DDP, torch.compile and Lightning modules
        if all(key.startswith(wrapper) for key in state):
            state = {key.removeprefix(wrapper): value for key, value in state.items()}
    return state


def _local(path: Path) -> tuple[Path, dict[str, Any]]:
    if path.is_dir():
        files = [path / name for name in (*_WEIGHT_FILES, "checkpoints/last.ckpt") if (path / name).is_file()]
        if not files:
            raise WeightsError(
                f"{path} has no {', '.join(_WEIGHT_FILES)} or checkpoints/last.ckpt. Name the file."
            )
        path = files[0]
    # Only Hub-style names vouch that the JSON beside a file is about that file.
    beside = ("config.json", "preprocessor_config.json") if path.name in _WEIGHT_FILES else ()
    return path, {name: _json(path.with_name(name)) for name in beside if path.with_name(name).is_file()}


def _from_hub(source: str) -> tuple[Path, dict[str, Any]]:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    repository, _, revision = source.removeprefix("hf-hub:").removeprefix("hf_hub:").partition("@")
    if timm.is_model(repository) and "." in repository:
        repository = f"timm/{repository}"
    if repository.count("/") != 1 or repository.startswith(("/", ".", "~")) or repository.endswith(_SUFFIXES):
        raise WeightsError(
            f"There is no file {source}. model.weights is a path, or a Hub id such as owner/name."
        )

    def fetch(name: str) -> Path | None:
        try:
            return Path(hf_hub_download(repository, name, revision=revision or None))
        except Exception as error:
            if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
                return None
            raise WeightsError(
                f"{source} is not a local path, and the Hugging Face Hub did not give its {name} "
                f"({type(error).__name__}). Check the name and your connection, or give a local path."
            ) from error

    documents = {"config.json": _json(file)} if (file := fetch("config.json")) else {}
    if "model_type" in documents.get("config.json", {}):
        hugging_face.design(documents["config.json"], source)  # refuse before the large download
        documents |= (
            {"preprocessor_config.json": _json(file)} if (file := fetch("preprocessor_config.json")) else {}
        )
    if (file := next(filter(None, map(fetch, _WEIGHT_FILES)), None)) is None:
        raise WeightsError(
            f"{source} has no {' or '.join(_WEIGHT_FILES)}. Download its weights and give the path."
        )
    return file, documents


def _json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise WeightsError(f"{path} is not valid JSON ({error}). Copy it again.") from None
