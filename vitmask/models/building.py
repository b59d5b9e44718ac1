"""Build the timm model that the settings describe."""

import difflib
from typing import Any

import timm
from timm.layers import to_2tuple
from timm.models.naflexvit import NaFlexVit
from torch import nn

from vitmask.errors import ConfigError
from vitmask.models import plain
from vitmask.settings import ModelSettings, unknown_key

MICRO = "vit_micro"
_MICRO_BASE = "vit_tiny_patch16_224"
_MICRO_ARGUMENTS = {
    "img_size": 28,
    "embed_dim": 64,
    "depth": 4,
    "num_heads": 4,
    "class_token": False,
    "global_pool": "avg",
}


def build_model(settings: ModelSettings, outputs: int, *, native: bool = False) -> nn.Module:
    """Freshly initialised from torch's global generator. With `native`, as a NaFlexVit."""
    name, arguments = settings.name, settings.arguments
    if name == MICRO:
        # Smaller patches when native, so that items of different outlines differ in length.
        name, arguments = _MICRO_BASE, _MICRO_ARGUMENTS | {"patch_size": 4 if native else 7} | arguments
    _require_known(name)
    if arguments.pop("pretrained", False) or "checkpoint_path" in arguments:
        raise ConfigError(
            "Load weights with model.weights=..., which checks them and follows their preprocessing."
        )
    form: dict[str, Any] = {"use_naflex": True} if native else {}
    try:
        model = timm.create_model(name, num_classes=outputs, **arguments, **form)
    except (TypeError, AssertionError, RuntimeError, ValueError, KeyError) as error:
        raise _refusal(settings, error) from error
    if native and not isinstance(model, NaFlexVit):
        raise _not_native(settings.name)

    config = dict(model.pretrained_cfg)  # type: ignore[arg-type]
    if "img_size" in arguments:
        config["input_size"] = (3, *to_2tuple(arguments["img_size"]))
    vars(model)["pretrained_cfg"] = config | ({"crop_pct": 1.0} if settings.name == MICRO else {})
    _customise(model, settings)
    return model


def _customise(model: Any, settings: ModelSettings) -> None:
    if settings.positions == "sincos":
        plain.use_sincos_positions(model)
    if settings.pre_logits:
        plain.add_pre_logits(model)
    if settings.init == "big_vision":
        plain.initialise_as_big_vision(model)
    if settings.norm_eps is not None:
        for module in model.modules():
            if isinstance(module, nn.LayerNorm):
                module.eps = settings.norm_eps
    if settings.grad_checkpointing:
        model.set_grad_checkpointing()


def _require_known(name: str) -> None:
    if not timm.is_model(name) or ":" in name:
        close = difflib.get_close_matches(name, [MICRO, *timm.list_models()])
        raise ConfigError(
            f"timm has no model called {name}. "
            + (f"Did you mean {' or '.join(close)}?" if close else "timm.list_models() lists them.")
            + (" A Hub id goes in model.weights." if "/" in name else "")
        )


def _refusal(settings: ModelSettings, error: Exception) -> ConfigError:
    if "'use_naflex'" in str(error):
        return _not_native(settings.name)
    for key in settings.arguments:
        if "unexpected keyword" in str(error) and f"'{key}'" in str(error):
            return ConfigError(f"timm's {settings.name} takes no `{key}`. {unknown_key(f'model.{key}')}")
    return ConfigError(
        f"timm cannot build {settings.name} with {settings.arguments}: {error!r}. Check the model keys."
    )


def _not_native(name: str) -> ConfigError:
    return ConfigError(
        f"input=native runs on timm's NaFlexVit, and {name} has no such form. Choose a vit_* model."
    )
