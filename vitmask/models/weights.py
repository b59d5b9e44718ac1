"""Pretrained weights from a run, a file, a folder or the Hugging Face Hub, and what is known about them."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import timm
from timm.layers import to_2tuple
from torch import Tensor

from vitmask.errors import WeightsError
from vitmask.models import hugging_face, hugging_face_vit
from vitmask.models.checkpoint import read_checkpoint
from vitmask.runs.exports import ABOUT, EXPORT_WEIGHTS, export_record

_CLASSIFIER = re.compile(r"(head|head_dist|head\.fc|heads\.head|fc|classifier)\.(weight|bias)")
_INNER_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_AVERAGE = "ema.module."  # in the state of a ViTClassifier, beside "model."
_SHARDS = "model.safetensors.index.json"
_HUB_FILES = ("model.safetensors", "pytorch_model.bin", _SHARDS)
_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".tar", ".npz")


@dataclass(frozen=True)
class Weights:
    """A state dict, and whatever its source says about the model that it belongs to."""

    source: str
    state: dict[str, Tensor]
    design: dict[str, Any] = field(default_factory=dict)  # model settings that rebuild the architecture
    preprocessing: dict[str, Any] = field(default_factory=dict)  # fields of Preprocessing
    classes: list[str] | None = None  # one name for each of the classifier's outputs
    heads: int | None = None  # attention heads, which no tensor's shape shows
    attention: dict[str, Any] | None = None  # the settings of the backend that they were trained with
    progress: tuple[int, int] | None = None  # the optimiser steps done, and those of their whole run
    held_out: dict[str, Any] | None = None  # the share of their training images that they never saw
    required: dict[str, Any] = field(default_factory=dict)  # model settings that hold for any model named
    hugging_face: bool = False  # if so, the name in `design` is only a base to build on
    unused: list[str] = field(default_factory=list)  # keys of the source that no classifier has a use for
    lacks: str | None = None  # the file that would state their preprocessing, if it is not there

    @property
    def outputs(self) -> int | None:
        """The number of classes; None if there is no classifier."""
        found = next((len(tensor) for key, tensor in self.state.items() if self.is_classifier(key)), None)
        return found or len(self.classes or ()) or None

    def is_classifier(self, key: str) -> bool:
        """Whether a state key belongs to a layer that has one output for each class."""
        return bool(_CLASSIFIER.fullmatch(key)) or key.rpartition(".")[0] in self._classifier_layers

    @cached_property
    def _classifier_layers(self) -> set[str]:
        name = self.design.get("name", "")
        if name.startswith(hugging_face.PREFIX):
            return hugging_face.classifier_layers(self.design)
        stated = None if "_target_" in self.design else timm.get_pretrained_cfg(name.partition(".")[0])
        layers = stated.classifier if stated else None
        return {layers} if isinstance(layers, str) else set(layers or ())

    @property
    def built_for(self) -> tuple[int, int] | None:
        """The image size that their model was built for, where that is known."""
        design, name = self.design, self.design.get("name", "")
        if name.startswith(hugging_face.PREFIX):  # it keeps its tables, and resizes them in each pass
            return None
        size = design.get("img_size") or design.get("image_size")
        if not size and "_target_" not in design:
            usual = timm.get_pretrained_cfg(name.partition(".")[0])
            size = self.preprocessing.get("size") or (usual and usual.input_size[1:])
        return to_2tuple(size) if size else None

    @property
    def is_native(self) -> bool:
        """Whether they are a NaFlexVit's, as `input=native` trains."""
        return any(key.startswith("embeds.") for key in self.state)


def read_weights(source: str, *, use_ema: bool = False) -> Weights:
    """`source` is a file, a folder, a run directory, a Hub id or a timm name with its tag."""
    file, config, processor = _on_disk(Path(source)) if Path(source).exists() else _on_hub(source)
    content = _read_shards(file) if file.name == _SHARDS else read_checkpoint(file)
    if "vitmask" in content:
        return from_checkpoint(content, source, use_ema=use_ema)
    state = _state_in(content, source, use_ema)
    if file.name == EXPORT_WEIGHTS:
        weights = Weights(source, state)
    elif config.get("model_type", "vit") != "vit":
        weights = _from_transformers(source, content, config, file.parent if processor else None)
    elif "model_type" in config or hugging_face_vit.is_vit(state):
        weights = _from_transformers_vit(source, state, config, processor)
    else:
        weights = _from_timm(source, state, config) if "architecture" in config else Weights(source, state)
    if not (processor if "model_type" in config else config or Path(source).exists()):
        weights = replace(weights, lacks="preprocessor_config.json" if config else "config.json")
    about = export_record(file)
    return _described(source, weights.state, about) if about else weights


def from_checkpoint(checkpoint: dict[str, Any], source: str, *, use_ema: bool = False) -> Weights:
    """The weights in a vitmask checkpoint that `read_checkpoint` has read."""
    return _described(source, _state_in(checkpoint, source, use_ema), checkpoint["vitmask"])


def _described(source: str, state: dict[str, Tensor], record: dict[str, Any]) -> Weights:
    about = {key: record[key] for key in ABOUT}
    about["progress"] = about["progress"] and tuple(about["progress"])
    required = {key: value for key, value in about["design"].items() if key in ("norm_eps", "act_layer")}
    return Weights(source, state, **about, required=required)


def unwrapped(keys: Iterable[str]) -> list[str]:
    """State keys without what torch.compile, activation checkpointing, DDP or a Lightning module add."""
    names = [_INNER_WRAPPERS.sub("", key) for key in keys]
    while names and any(all(name.startswith(outer) for name in names) for outer in ("module.", "model.")):
        names = [name.partition(".")[2] for name in names]
    return names


def _from_transformers(
    source: str, state: dict[str, Tensor], config: dict[str, Any], processor_folder: Path | None
) -> Weights:
    design = hugging_face.design(config, source)
    processor = hugging_face.processor_config(processor_folder) if processor_folder else {}
    preprocessing = hugging_face.preprocessing(processor) if processor else {}
    design |= {"img_size": list(size)} if (size := preprocessing.get("size")) else {}
    state, unused = hugging_face.converted(design, state, source)
    if processor.get("do_flip_channel_order"):  # the first convolution takes the flip on itself
        first = next(key for key, tensor in state.items() if tensor.ndim == 4 and tensor.shape[1] == 3)
        state[first] = state[first].flip(1)
    weights = Weights(source, state, design, preprocessing, hugging_face=True, unused=unused)
    return _with_classes(weights, config.get("id2label"))


def _from_transformers_vit(
    source: str, state: dict[str, Tensor], config: dict[str, Any], processor: dict[str, Any]
) -> Weights:
    design, required = hugging_face_vit.design(config)
    state, unused = hugging_face_vit.to_timm(state)
    weights = Weights(
        source,
        state,
        design,
        hugging_face.preprocessing(processor),
        heads=config.get("num_attention_heads"),
        required=required,
        hugging_face=True,
        unused=unused,
    )
    return _with_classes(weights, config.get("id2label"))


def _from_timm(source: str, state: dict[str, Tensor], config: dict[str, Any]) -> Weights:
    stated = config.get("pretrained_cfg", config)
    design = {"name": config["architecture"], **config.get("model_args", {})}
    usual, size = timm.get_pretrained_cfg(design["name"]), list(stated.get("input_size", ()))[1:]
    if usual and size and size != list(usual.input_size[1:]):  # one architecture has weights of several sizes
        design.setdefault("img_size", size)
    preprocessing = {
        key: stated[key] for key in ("mean", "std", "interpolation", "crop_pct") if key in stated
    }
    preprocessing["squash"] = stated.get("crop_mode") == "squash"
    names = config.get("label_names") or config.get("labels")  # the second is timm's earlier key
    return _with_classes(Weights(source, state, design, preprocessing), names)


def _with_classes(weights: Weights, stated: Any) -> Weights:
    names, outputs = hugging_face.class_names(stated), weights.outputs
    if names and outputs and len(names) != outputs:
        raise WeightsError(
            f"The config.json of {weights.source} names {len(names):,} classes, and its classifier has "
            f"{outputs:,} outputs. Correct the names, or remove them."
        )
    return replace(weights, classes=names if outputs else None)


def _shard_names(index: Path) -> list[str]:
    return sorted({Path(name).name for name in _json(index).get("weight_map", {}).values()})


def _read_shards(index: Path) -> dict[str, Any]:
    shards = (read_checkpoint(index.with_name(name)) for name in _shard_names(index))
    return {key: tensor for shard in shards for key, tensor in shard.items()}


def _state_in(content: dict[str, Any], source: str, use_ema: bool) -> dict[str, Tensor]:
    keys = ("state_dict_ema", "model_ema") if use_ema else ("state_dict", "model")
    found = [content[key] for key in keys if isinstance(content.get(key), dict)]
    whole = content.get("state_dict", content)
    if isinstance(whole, dict) and any(str(key).startswith(_AVERAGE) for key in whole):
        prefix = _AVERAGE if use_ema else "model."
        found = [{key.removeprefix(prefix): each for key, each in whole.items() if key.startswith(prefix)}]
    if use_ema and not found:
        raise WeightsError(f"{source} has no averaged weights. Leave out model.use_ema.")
    state = found[0] if found else content
    if not state or not all(isinstance(value, Tensor) for value in state.values()):
        raise WeightsError(f"Found no weights in {source}. Save them at the top level or under `state_dict`.")
    return dict(zip(unwrapped(state), state.values(), strict=True))


# Each of the two gives the weights file, and the content of config.json and preprocessor_config.json.


def _on_disk(path: Path) -> tuple[Path, dict[str, Any], dict[str, Any]]:
    names = (*_HUB_FILES, EXPORT_WEIGHTS, "checkpoints/last.ckpt")
    file = next((path / name for name in names if (path / name).is_file()), path)
    if file.is_dir():
        raise WeightsError(f"{path} has none of {', '.join(names)}. Name the file.")
    if file.name not in _HUB_FILES:  # only those names vouch that the JSON beside a file is about it
        return file, {}, {}
    return file, _json(file.with_name("config.json")), _json(file.with_name("preprocessor_config.json"))


def _on_hub(source: str) -> tuple[Path, dict[str, Any], dict[str, Any]]:
    repository, _, revision = source.removeprefix("hf-hub:").removeprefix("hf_hub:").partition("@")
    if timm.is_model(repository) and "." in repository:
        repository = f"timm/{repository}"
    if repository.count("/") != 1 or repository.startswith(("/", ".", "~")) or repository.endswith(_SUFFIXES):
        raise WeightsError(
            f"There is no file {source}. model.weights is a path, or a Hub id such as owner/name."
        )
    download = partial(_download, repository, revision or None)
    config, processor = _json(download("config.json")) or _config_in_timm(repository), {}
    if "model_type" in config:
        if config["model_type"] != "vit":
            hugging_face.design(config, source)  # refuses what cannot be built, before the large download
        processor = _json(download("preprocessor_config.json"))
    if (file := next(filter(None, map(download, _HUB_FILES)), None)) is None:
        raise WeightsError(
            f"{source} is not a local path, and neither the Hugging Face Hub nor its cache gave its "
            f"{' or '.join(_HUB_FILES[:2])}. Check the name and your connection, or give a local path."
        )
    for shard in _shard_names(file) if file.name == _SHARDS else ():
        download(shard)
    return file, config, processor


def _download(repository: str, revision: str | None, name: str) -> Path | None:
    """None if the repository has no such file or, offline, if the Hub's cache has not."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except EntryNotFoundError:
        return None
    except Exception as error:
        raise WeightsError(
            f"{repository} is not a local path, and the Hugging Face Hub did not give its {name} "
            f"({type(error).__name__}). Check the name and your connection, or give a local path."
        ) from error


def _config_in_timm(repository: str) -> dict[str, Any]:
    """The config of timm's own weights. timm knows it, and so leaves no config.json in the cache."""
    if (name := repository.removeprefix("timm/")) not in timm.list_pretrained():
        return {}
    stated: Any = timm.get_pretrained_cfg(name)
    return {"architecture": name.partition(".")[0], "pretrained_cfg": stated.to_dict()}


def _json(file: Path | None) -> dict[str, Any]:
    try:
        return json.loads(file.read_bytes()) if file and file.is_file() else {}
    except ValueError as error:
        raise WeightsError(f"{file} is not valid JSON ({error}). Copy it again.") from None
