"""Convert the weights and configs of Hugging Face transformers' ViT to timm's."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from vitmask.errors import WeightsError

_RENAMES = [
    (r"^vit\.", ""),
    (r"^embeddings\.cls_token", "cls_token"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^(encoder\.layer|layers)\.", "blocks."),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"attention\.(output\.dense|o_proj)", "attn.proj"),
    (r"attention\.(?:attention\.([qkv])[a-z]+|([qkv])_proj)", r"attn.\1\2"),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
    (r"^layernorm\.", "norm."),
    (r"^classifier\.", "head."),
]
_UNUSED = re.compile(r"(vit\.)?(pooler\.|embeddings\.mask_token)")
_ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh"}
_INTERPOLATIONS = {2: "bilinear", 3: "bicubic"}  # Pillow's numbers


def is_vit(state: dict[str, Tensor]) -> bool:
    """Whether a state dict has the keys of transformers' ViT."""
    return any(key.removeprefix("vit.").startswith("embeddings.patch_embeddings.") for key in state)


def class_names(labels: Mapping[Any, Any] | Sequence[Any] | None) -> list[str] | None:
    """The names in an `id2label` or a list. None if they are only the placeholders LABEL_0, LABEL_1..."""
    pairs = labels.items() if isinstance(labels, Mapping) else enumerate(labels or ())
    by_index = {str(index): str(name) for index, name in pairs}
    names = [by_index.get(str(index), f"LABEL_{index}") for index in range(len(by_index))]
    return None if all(re.fullmatch(r"LABEL_\d+", name) for name in names) else names


def to_timm(state: dict[str, Tensor]) -> tuple[dict[str, Tensor], list[str]]:
    """The state dict with timm's keys, and the keys that were left out, as their own classifier does."""
    renamed, unused = {}, [key for key in state if _UNUSED.match(key)]
    for key, tensor in state.items():
        if key not in unused:
            for pattern, replacement in _RENAMES:
                key = re.sub(pattern, replacement, key)
            renamed[key] = tensor
    for query in [key for key in renamed if ".attn.q." in key]:
        parts = [query.replace(".q.", f".{part}.") for part in "qkv"]
        if all(part in renamed for part in parts):  # otherwise loading reports the strays
            renamed[query.replace(".q.", ".qkv.")] = torch.cat([renamed.pop(part) for part in parts])
    return renamed, unused


def design(config: dict[str, Any], source: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The model settings for a config.json, and those among them that hold whichever model is named."""
    if config.get("model_type", "vit") != "vit":
        raise WeightsError(
            f"{source} is a Hugging Face `{config['model_type']}` model, and only `vit` is mapped to timm. "
            "Use timm's copy of those weights, whose Hub id starts with timm/."
        )
    required = {"norm_eps": config.get("layer_norm_eps", 1e-12)}
    if (activation := config.get("hidden_act", "gelu")) != "gelu":
        required["act_layer"] = _ACTIVATIONS.get(activation, activation)
    if not config:
        return {}, required
    width = config.get("hidden_size", 768)
    shape = {
        "img_size": config.get("image_size", 224),
        "patch_size": config.get("patch_size", 16),
        "embed_dim": width,
        "depth": config.get("num_hidden_layers", 12),
        "num_heads": config.get("num_attention_heads", 12),
        "mlp_ratio": (config.get("intermediate_size", 3072) + 0.5) / width,  # timm rounds the product down
        "qkv_bias": config.get("qkv_bias", True),
    }
    return {"name": "vit_base_patch16_224", **shape, **required}, required


def preprocessing(config: dict[str, Any]) -> dict[str, Any]:
    """The fields of Preprocessing for a ViTImageProcessor, which squashes the whole image to size."""
    normalises = config.get("do_normalize", True)
    mean, std = (
        config.get(key, 0.5) if normalises else off for key, off in (("image_mean", 0.0), ("image_std", 1.0))
    )
    return {
        "mean": mean if isinstance(mean, list) else [mean] * 3,
        "std": std if isinstance(std, list) else [std] * 3,
        "interpolation": _INTERPOLATIONS.get(config.get("resample", 2), "bicubic"),
        "crop_pct": 1.0,
        "squash": True,
    }
