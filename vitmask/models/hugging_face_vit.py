"""Hugging Face transformers' ViT in timm's terms, and back.

Of transformers' models only this one is built by timm. So its weights fit timm's `vit_*` models, with their
keys, other image sizes and `input=native`, and need no transformers.
"""

import re
from typing import Any

import torch
from torch import Tensor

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
_RENAMES_BACK = [
    (r"^cls_token", "embeddings.cls_token"),
    (r"^pos_embed", "embeddings.position_embeddings"),
    (r"^patch_embed\.proj", "embeddings.patch_embeddings.projection"),
    (r"^blocks\.", "encoder.layer."),
    (r"norm1", "layernorm_before"),
    (r"norm2", "layernorm_after"),
    (r"attn\.proj", "attention.output.dense"),
    (r"mlp\.fc1", "intermediate.dense"),
    (r"mlp\.fc2", "output.dense"),
    (r"^norm\.", "layernorm."),
    (r"^(?!head\.)", "vit."),
    (r"^head\.", "classifier."),
]
_UNUSED = re.compile(r"(vit\.)?(pooler\.|embeddings\.mask_token)")
_ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh"}


def is_vit(state: dict[str, Tensor]) -> bool:
    """Whether a state dict has the keys of transformers' ViT."""
    return any(key.removeprefix("vit.").startswith("embeddings.patch_embeddings.") for key in state)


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


def from_timm(model: Any, activation: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The config.json and the state dict, for transformers, of a plain timm VisionTransformer."""
    state = {}
    for key, tensor in model.state_dict().items():
        for pattern, replacement in _RENAMES_BACK:
            key = re.sub(pattern, replacement, key)
        parts = ("query", "key", "value") if ".attn.qkv." in key else ("",)
        for part, chunk in zip(parts, tensor.chunk(len(parts)), strict=True):
            state[key.replace("attn.qkv", f"attention.attention.{part}")] = chunk
    block, sizes = model.blocks[0], (model.patch_embed.img_size, model.patch_embed.patch_size)
    image_size, patch_size = (size[0] if size[0] == size[1] else size for size in sizes)
    config = {
        "model_type": "vit",
        "architectures": ["ViTForImageClassification"],
        "image_size": image_size,
        "patch_size": patch_size,
        "hidden_size": model.embed_dim,
        "num_hidden_layers": len(model.blocks),
        "num_attention_heads": block.attn.num_heads,
        "intermediate_size": block.mlp.fc1.out_features,
        "qkv_bias": block.attn.qkv.bias is not None,
        "layer_norm_eps": block.norm1.eps,
        "hidden_act": "gelu_pytorch_tanh" if activation == "gelu_tanh" else activation,
    }
    return config, state


def design(config: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The model settings for a config.json, and those among them that hold whichever model is named."""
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
