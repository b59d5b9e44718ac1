"""Build the model that the settings describe: one of timm's or transformers', or the user's own."""

import difflib
import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import psutil
import timm
import torch
from timm.layers import to_2tuple
from timm.models.naflexvit import NaFlexEmbeds, NaFlexVit
from torch import Tensor, nn

from vitmask.errors import ConfigError
from vitmask.models import big_vision, hugging_face
from vitmask.models._compat import EmbedsWithoutWaiting
from vitmask.models.loading import choose_design
from vitmask.models.mimetic import initialise_mimetically
from vitmask.models.native import example_input
from vitmask.models.stem import use_whitening_stem
from vitmask.models.weights import read_weights
from vitmask.settings import ModelSettings, Settings
from vitmask.settings.keys import unknown_key
from vitmask.settings.validation import MAX_PATCHES
from vitmask.targets import Instantiate, parameters_of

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
_ARCHITECTURE_KEYS = (
    "name",
    "positions",
    "pre_logits",
    "whitening_stem",
    "stem_conv_channels",
    "init",
    "norm_eps",
)
_REFUSALS = (TypeError, AssertionError, RuntimeError, ValueError, LookupError, ArithmeticError)


def build_model(
    settings: ModelSettings,
    outputs: int,
    *,
    native: bool = False,
    instantiate: Instantiate | None = None,
    builder: Callable[..., nn.Module] | None = None,
) -> nn.Module:
    """A model that is freshly initialised from torch's global generator.

    Args:
        outputs: The number of classes.
        native: Build it as a NaFlexVit, for images of their own shapes.
        instantiate: Builds a model that has a `_target_`.
        builder: Stands in for that `_target_`, which is then not imported.
    """
    if settings.target:
        model, settings = _own_model(settings, outputs, instantiate, builder)
    elif settings.name.startswith(hugging_face.PREFIX):
        model = hugging_face.build(settings.name, settings.arguments, outputs)
    else:
        model = _timm_model(settings, outputs, native)
    if native and not isinstance(model, NaFlexVit):
        raise _not_native(settings.title)
    if isinstance(model, NaFlexVit) and type(model.embeds) is NaFlexEmbeds:
        model.embeds.__class__ = EmbedsWithoutWaiting
    _customise(model, settings)
    return model


def example_model(
    settings: Settings, device: torch.device, instantiate: Instantiate
) -> tuple[nn.Module, Callable[[], Tensor]]:
    """A fresh model, and a function that runs it on two made-up images. Weights lend only their design."""
    weights = read_weights(settings.model.weights) if settings.model.weights else None
    design = ModelSettings.parse(choose_design(settings.model, weights, settings.data.image_size))
    torch.manual_seed(settings.seed)
    native = settings.input.name == "native"
    model = build_model(design, outputs=10, native=native, instantiate=instantiate).to(device)
    size = to_2tuple(settings.data.image_size or stated_input(model).get("input_size", (3, 224, 224))[1:])
    images: Any = torch.randn(2, 3, *size, device=device)
    if native:
        images = example_input(model, size, device, mask_queries=settings.input.mask_queries)
    return model, lambda: model(images)


@torch.no_grad()
def nudge_weights(model: nn.Module, seed: int) -> None:
    """Move every weight one unit in the last place, up or down at random, for `attention=control`.

    Zeros stay: their neighbours are subnormal, which slows a CPU and changes nothing.
    """
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        direction = torch.where(torch.rand(parameter.shape, generator=generator) < 0.5, -torch.inf, torch.inf)
        parameter.copy_(torch.where(parameter == 0, parameter, parameter.nextafter(direction.to(parameter))))


def timm_arguments(settings: ModelSettings, native: bool) -> tuple[str, dict[str, Any]]:
    """The name and the arguments for `timm.create_model`."""
    name, arguments = settings.name, settings.arguments
    if name == MICRO:
        # Smaller patches when native, so that items of different outlines differ in length.
        name, arguments = _MICRO_BASE, _MICRO_ARGUMENTS | {"patch_size": 4 if native else 7} | arguments
    stated = timm.get_pretrained_cfg(name.partition(".")[0])
    if (
        "img_size" in arguments
        and stated
        and not stated.fixed_input_size
        and not _takes(name, "img_size", 224)
    ):
        del arguments["img_size"]  # a ResNet takes any size, and no argument for it
    return name, arguments | ({"use_naflex": True} if native else {})


def stated_input(model: nn.Module) -> dict[str, Any]:
    """What a model says of its input, with the keys of timm's `pretrained_cfg`. It may say nothing."""
    config = dict(getattr(model, "pretrained_cfg", {}))
    owners = getattr(model, "patch_embed", None), model, getattr(model, "config", None)
    sizes = (getattr(owner, name, None) for owner in owners for name in ("img_size", "image_size"))
    if size := next(filter(None, sizes), None):
        config["input_size"] = (3, *to_2tuple(size))
    return config


@contextmanager
def whole_patches_only(model: nn.Module, setting: str = "data.image_size") -> Iterator[None]:
    """A block in which the model refuses images whose last rows or columns would be in no patch."""

    def check(layer: Any, inputs: tuple[Tensor, ...]) -> None:
        channels, *size = inputs[0].shape[-3:]
        patch = to_2tuple(layer.stride)
        kept = [side - side % step for side, step in zip(size, patch, strict=True)]
        if channels == 3 and kept != size and all(kept):
            above = [side + -side % step for side, step in zip(size, patch, strict=True)]
            choices = " or ".join(str(h) if h == w else f"[{h},{w}]" for h, w in (kept, above))
            lost = 1 - math.prod(kept) / math.prod(size)
            raise ConfigError(
                f"Patches of {patch[0]}x{patch[1]} pixels leave out {lost:.0%} of an image of "
                f"{size[0]}x{size[1]}. Set {setting} to {choices}."
            )

    with ExitStack() as hooks:
        for layer in (each for each in model.modules() if isinstance(each, nn.Conv2d | nn.Unfold)):
            if layer.padding in (0, (0, 0)) and to_2tuple(layer.kernel_size) == to_2tuple(layer.stride):
                hooks.enter_context(layer.register_forward_pre_hook(check))
        yield


def _own_model(
    settings: ModelSettings,
    outputs: int,
    instantiate: Instantiate | None,
    builder: Callable[..., nn.Module] | None,
) -> tuple[nn.Module, ModelSettings]:
    """The user's model, and the settings left to apply: those that its signature does not name."""
    assert settings.target is not None
    named = (
        inspect.signature(builder).parameters if builder else parameters_of(settings.target, "model._target_")
    )
    taken = {
        key: value for key, value in settings.changed().items() if key in _ARCHITECTURE_KEYS and key in named
    }
    arguments = settings.arguments | taken
    if builder is not None:
        model = builder(num_classes=outputs, **arguments)
    else:
        assert instantiate is not None
        model = instantiate({"_target_": settings.target, **arguments}, "model", num_classes=outputs)
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model._target_ gave a {type(model).__name__}. Make it return a torch.nn.Module.")
    return model, ModelSettings.parse(
        {key: value for key, value in settings.plain().items() if key not in taken}
    )


def _timm_model(settings: ModelSettings, outputs: int, native: bool) -> nn.Module:
    name, arguments = timm_arguments(settings, native)
    _require_known(name)
    if arguments.pop("pretrained", False) or "checkpoint_path" in arguments:
        raise ConfigError(
            "Load weights with model.weights=..., which checks them and follows their preprocessing."
        )
    if settings.arguments or settings.num_classes:
        _require_room(settings, name, {"num_classes": outputs, **arguments})
    try:
        model = timm.create_model(name, num_classes=outputs, **arguments)
    except _REFUSALS as error:
        stray = next((key for key, value in arguments.items() if not _takes(name, key, value)), None)
        if stray == "use_naflex":
            raise _not_native(settings.name) from error
        remedy = unknown_key(f"model.{stray}") if stray else "Check the model keys."
        raise ConfigError(
            f"timm cannot build {settings.name} with {settings.arguments}: {error!r}. {remedy}"
        ) from error
    config = dict(model.pretrained_cfg)  # type: ignore[arg-type]
    if size := arguments.get("img_size") or settings.arguments.get("img_size"):
        config["input_size"] = (3, *to_2tuple(size))
    vars(model)["pretrained_cfg"] = config | ({"crop_pct": 1.0} if settings.name == MICRO else {})
    return model


def _require_room(settings: ModelSettings, name: str, arguments: dict[str, Any]) -> None:
    """Refuses a model that is too large for this machine, by building it on the meta device first."""
    try:
        with torch.random.fork_rng([]), torch.device("meta"):
            model = timm.create_model(name, **arguments)
    except _REFUSALS:  # building it in earnest says why, unless the meta device was the reason
        return
    size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    described = f"{settings.name} with {settings.arguments}"
    if size > (memory := psutil.virtual_memory().total):
        raise ConfigError(
            f"{described} has {size / 1e9:,.0f} GB of weights, and this machine has {memory / 1e9:,.0f} GB "
            "of memory. Check the model keys."
        )
    if (patches := getattr(getattr(model, "patch_embed", None), "num_patches", 0) or 0) > MAX_PATCHES:
        raise ConfigError(
            f"{described} cuts an image into {patches:,} patches, and the limit is {MAX_PATCHES:,}. "
            "Lower the image size, or raise model.patch_size."
        )


def _takes(name: str, key: str, value: Any) -> bool:
    """Whether timm's model has that argument. Its functions take **kwargs, so only trying tells."""
    try:
        with torch.device("meta"):
            timm.create_model(name, **{key: value})
    except _REFUSALS as error:
        return not isinstance(error, TypeError)
    return True


def _customise(model: Any, settings: ModelSettings) -> None:
    if settings.positions == "sincos":
        big_vision.use_sincos_positions(model)
    if settings.pre_logits:
        big_vision.add_pre_logits(model)
    if settings.whitening_stem:
        use_whitening_stem(model, settings.stem_conv_channels)
    if settings.init == "big_vision":
        big_vision.initialise_as_big_vision(model)
    elif settings.init == "mimetic":
        initialise_mimetically(model)
    if settings.norm_eps is not None:
        for module in model.modules():
            if isinstance(module, nn.LayerNorm):
                module.eps = settings.norm_eps
    if settings.grad_checkpointing:
        if not hasattr(model, "set_grad_checkpointing"):
            raise ConfigError(
                "model.grad_checkpointing calls set_grad_checkpointing(), as timm's models have it. Add "
                f"that method to {type(model).__name__}, or leave the key out."
            )
        model.set_grad_checkpointing()


def _require_known(name: str) -> None:
    if not timm.is_model(name) or ":" in name:
        close = difflib.get_close_matches(name, [MICRO, *timm.list_models()])
        raise ConfigError(
            f"timm has no model called {name}. "
            + (f"Did you mean {' or '.join(close)}?" if close else "timm.list_models() lists them.")
            + (" A Hub id goes in model.weights." if "/" in name else "")
        )


def _not_native(name: str) -> ConfigError:
    return ConfigError(
        f"input=native runs on timm's NaFlexVit, and {name} has no such form. Choose a vit_* model."
    )
