"""Export trained weights as a folder for `load_model`, and for timm or transformers if either can build them.

A library gets the folder in its own form only if it then gives the same logits. Any other folder has none of
the files that they look for, so that neither can load it as another network.
"""

import json
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from timm.models import VisionTransformer
from torch import Tensor, nn

from vitmask.attention.call import OPTIONS
from vitmask.attention.sites import is_in_backend
from vitmask.backend_names import SOFTMAX_BACKENDS
from vitmask.errors import ConfigError, WeightsError
from vitmask.models import hugging_face, hugging_face_vit
from vitmask.models.build import stated_input, timm_arguments
from vitmask.models.trained import arguments_needed, load_model_call, read_trained, restore
from vitmask.models.weights import Weights
from vitmask.runs.exports import ABOUT, EXPORT_WEIGHTS, write_export_record
from vitmask.settings import ModelSettings, backend_title
from vitmask.settings.attention import own_code

_TIMM = "timm.create_model({!r}, pretrained=True)"
_TRANSFORMERS = "transformers.AutoModelForImageClassification.from_pretrained({!r})"


@dataclass(frozen=True)
class Exported:
    """How an exported folder is loaded."""

    calls: list[str]  # in Python
    no_library: str | None  # why timm and transformers cannot
    has_run: bool  # False if it needs the user's code, so that its tensors were compared and not its logits


class _Inexpressible(Exception):
    """A library cannot build this model. The message says why."""


def export(
    weights: Weights, folder: Path, *, input: dict[str, Any] | None = None, probed_as_softmax: bool = False
) -> Exported:
    """Write `folder`, which must be new or empty, and keep it once it has loaded as the same network.

    Args:
        input: The run's `input` section, for `vitmask predict`.
        probed_as_softmax: The run's probes show that its attention computes softmax attention.
    """
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise WeightsError(f"{folder} is not empty. Choose a new folder for DST, or remove this one.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}-", dir=folder.parent) as scratch:
        draft, calls, no_library = Path(scratch) / "export", [], None
        try:
            _require_softmax(weights, probed_as_softmax)
            plain = replace(weights, attention=None) if own_code(weights.attention or {}) else weights
            call = _write_for_a_library(plain, draft)
            weights, calls = plain, [call.format(f"local-dir:{folder}" if call == _TIMM else str(folder))]
        except _Inexpressible as reason:
            no_library = str(reason)
            _save(weights.state, _emptied(draft) / EXPORT_WEIGHTS)
        write_export_record(draft, {key: getattr(weights, key) for key in ABOUT} | {"input": input})
        has_run = _require_same_for_load_model(weights, read_trained(draft))
        draft.replace(folder)
    return Exported([*calls, load_model_call(folder, weights)], no_library, has_run)


def _require_softmax(weights: Weights, probed_as_softmax: bool) -> None:
    """Logits alone would not do: a variant can be as near to softmax attention as rounding on some images."""
    attention = weights.attention or {"name": "stock"}
    is_built_in = attention["name"] in (*SOFTMAX_BACKENDS, "stock")
    has_options = any(attention.get(key) not in (None, False) for key in OPTIONS)
    if has_options or any(map(is_in_backend, weights.state)) or not (is_built_in or probed_as_softmax):
        raise _Inexpressible(f"they would run plain softmax attention, not {backend_title(attention)}")


def _write_for_a_library(weights: Weights, draft: Path) -> str:
    """Write the folder for the library that can build the model. Returns the call that loads it."""
    settings = ModelSettings.parse(weights.design)
    if settings.target:
        raise _Inexpressible(f"its model is {settings.target}")
    if settings.pre_logits:
        raise _Inexpressible("their ViTs have no tanh layer before the classifier (model.pre_logits)")
    if settings.whitening_stem:
        raise _Inexpressible("their ViTs have no whitening stem (model.whitening_stem)")
    ours, stock = restore(weights), restore(replace(weights, attention=None))
    if isinstance(stock, hugging_face.Backbone):
        raise _Inexpressible(f"transformers has no classifier for {stock.config.model_type}")
    if settings.name.startswith(hugging_face.PREFIX):
        hugging_face.save(stock, weights.classes, _emptied(draft))
        return _checked_in_transformers(ours, weights, draft)
    try:
        return _write_for_timm(ours, stock, settings, weights, _emptied(draft))
    except _Inexpressible as reason:
        if settings.norm_eps is None or not isinstance(stock, VisionTransformer) or stock.cls_token is None:
            raise
        try:  # such a ViT is likely to have come from transformers
            config, state = hugging_face_vit.from_timm(stock, settings.arguments.get("act_layer", "gelu"))
        except AttributeError:  # it has other blocks
            raise reason from None
    labels = (
        hugging_face.label_config(weights.classes) if weights.classes else {"num_labels": weights.outputs}
    )
    _write_json(config | labels, _emptied(draft) / "config.json")
    _save(state, draft / "model.safetensors")
    return _checked_in_transformers(ours, weights, draft)


def _write_for_timm(
    ours: nn.Module, stock: nn.Module, settings: ModelSettings, weights: Weights, draft: Path
) -> str:
    name, arguments = timm_arguments(settings, weights.is_native)
    stated, preprocessing = stated_input(stock), weights.preprocessing
    pretrained = {key: stated[key] for key in ("input_size", "fixed_input_size", "first_conv", "classifier")}
    pretrained |= {key: preprocessing[key] for key in ("mean", "std", "interpolation", "crop_pct")}
    pretrained["crop_mode"] = "squash" if preprocessing["squash"] else "center"
    config = {
        "architecture": name.partition(".")[0],
        "num_classes": weights.outputs,
        "model_args": arguments,
        "pretrained_cfg": pretrained,
        **({"label_names": weights.classes} if weights.classes else {}),
    }
    _write_json(config, draft / "config.json")
    _save(weights.state, draft / "model.safetensors")
    try:
        theirs = timm.create_model(f"local-dir:{draft}", pretrained=True).eval()
    except Exception as error:
        raise _Inexpressible(f"timm fails on it with {error!r:.200}") from error
    for mine, other in zip(stock.modules(), theirs.modules(), strict=True):
        if isinstance(mine, nn.LayerNorm) and mine.eps != other.eps:
            raise _Inexpressible(f"timm's config.json has no place for model.norm_eps={mine.eps:g}")
    if not _agree(ours, theirs, _size(weights, ours)):
        raise _Inexpressible("timm gives other logits from the same settings and weights")
    return _TIMM


def _checked_in_transformers(ours: nn.Module, weights: Weights, draft: Path) -> str:
    size = _size(weights, ours)
    _write_json(hugging_face.processor_for(weights.preprocessing, size), draft / "preprocessor_config.json")
    try:
        with hugging_face.library() as transformers:
            kind = transformers.AutoModelForImageClassification
            theirs, report = kind.from_pretrained(draft, trust_remote_code=False, output_loading_info=True)
        agrees = not any(report.values()) and _agree(ours, lambda images: theirs(images).logits, size)
    except ConfigError:
        raise _Inexpressible(
            "transformers is not installed. Export it again after pip install 'vitmask[transformers]'"
        ) from None
    except Exception as error:
        raise _Inexpressible(f"transformers fails on it with {error!r:.200}") from error
    if not agrees:
        raise _Inexpressible("transformers gives another network from the same settings and weights")
    return _TRANSFORMERS


def _require_same_for_load_model(weights: Weights, exported: Weights) -> bool:
    """Compare the tensors and, unless that takes the user's code, the logits. Returns whether it did both."""
    is_same = weights.state.keys() == exported.state.keys() and all(
        torch.equal(tensor, exported.state[key].to(tensor.dtype)) for key, tensor in weights.state.items()
    )
    if can_run := not arguments_needed(weights):
        ours = restore(weights)
        is_same = is_same and _agree(ours, restore(exported), _size(weights, ours))
    if not is_same:
        raise WeightsError(
            f"The export of {weights.source} did not load as the same network, so it was not kept. Check "
            "that the weights are finite, and load the run itself with vitmask.load_model."
        )
    return can_run


@torch.no_grad()
def _agree(ours: nn.Module, theirs: Callable[[Tensor], Tensor], size: tuple[int, int]) -> bool:
    """Whether they give the same logits, but for the rounding of two float32 kernels."""
    images, logits = torch.randn(2, 3, *size, generator=torch.Generator().manual_seed(0)), []
    for network in (ours, theirs):
        with torch.random.fork_rng([]):  # a backend may draw in eval mode too
            output = network(images)
        logits.append(getattr(output, "logits", output))
    return bool((logits[0] - logits[1]).abs().max() <= 1e-6 + 1e-4 * logits[0].abs().max())


def _size(weights: Weights, model: nn.Module) -> tuple[int, int]:
    return tuple(weights.preprocessing.get("size") or stated_input(model)["input_size"][1:])


def _emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    return folder


def _write_json(content: dict[str, Any], file: Path) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n")


def _save(state: dict[str, Tensor], file: Path) -> None:
    tensors = {key: tensor.contiguous().clone() for key, tensor in state.items()}
    file.write_bytes(safetensors.torch.save(tensors, {"format": "pt"}))
