"""Export a checkpoint as a folder that plain timm loads with `create_model("local-dir:...")`."""

import json
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from torch import nn

from vitmask.attention.sites import is_in_backend
from vitmask.errors import WeightsError
from vitmask.models.build import build_model, stated_input, timm_arguments
from vitmask.models.weights import Weights
from vitmask.settings import ModelSettings


def export(weights: Weights, folder: Path) -> None:
    """Write `folder`, which must be new or empty, once timm has loaded it and given the same logits."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise WeightsError(f"{folder} is not empty. Choose a new folder for DST, or remove this one.")
    settings = ModelSettings.parse(weights.design)
    if settings.target:
        raise _refusal(f"its model is your own, {settings.target}")
    if settings.pre_logits:
        raise _refusal("its ViTs have no tanh layer before the classifier (model.pre_logits)")
    if extra := [key for key in weights.state if is_in_backend(key)]:
        raise _refusal(f"its attention has weights of its own, such as {extra[0]}")
    assert weights.outputs is not None
    model = build_model(settings, weights.outputs, native=weights.is_native).eval()
    model.load_state_dict(weights.state)

    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}-", dir=folder.parent) as scratch:
        (draft := Path(scratch) / "export").mkdir()
        config = _config(model, weights, *timm_arguments(settings, weights.is_native))
        (draft / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        tensors = {key: tensor.contiguous().clone() for key, tensor in weights.state.items()}
        (draft / "model.safetensors").write_bytes(safetensors.torch.save(tensors))
        _require_same(model, timm.create_model(f"local-dir:{draft}", pretrained=True).eval())
        draft.replace(folder)


def _config(model: nn.Module, weights: Weights, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    stated, preprocessing = stated_input(model), weights.preprocessing
    pretrained = {key: stated[key] for key in ("input_size", "fixed_input_size", "first_conv", "classifier")}
    pretrained |= {key: preprocessing[key] for key in ("mean", "std", "interpolation", "crop_pct")}
    pretrained["crop_mode"] = "squash" if preprocessing["squash"] else "center"
    return {
        "architecture": name.partition(".")[0],
        "num_classes": weights.outputs,
        "model_args": arguments,
        "pretrained_cfg": pretrained,
        **({"label_names": weights.classes} if weights.classes else {}),
    }


@torch.no_grad()
def _require_same(ours: nn.Module, theirs: nn.Module) -> None:
    for mine, other in zip(ours.modules(), theirs.modules(), strict=True):
        if isinstance(mine, nn.LayerNorm) and mine.eps != other.eps:
            raise _refusal(
                f"config.json has no place for model.norm_eps={mine.eps:g}, and timm uses {other.eps:g}"
            )
    images = torch.randn(2, *stated_input(ours)["input_size"])
    if not torch.allclose(ours(images), theirs(images), rtol=1e-5, atol=1e-6):
        raise _refusal("it gives other logits from the same settings and weights")


def _refusal(reason: str) -> WeightsError:
    return WeightsError(
        f"timm cannot express this model: {reason}. The checkpoint's `state_dict` has the weights, and "
        "`vitmask eval` scores them."
    )
