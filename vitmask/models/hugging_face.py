"""Image models that Hugging Face transformers builds, and the preprocessing that their processors state.

Such a model is named `transformers/MODEL_TYPE`. Only the library's own classes are used, never remote code.
"""

import difflib
import inspect
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from timm.layers import to_2tuple
from torch import Tensor, nn

from vitmask.errors import ConfigError, WeightsError

PREFIX = "transformers/"
_CONFIG = "transformers_config"  # the model key that holds config.json
# These name code or files to fetch, or they describe the saved head and not the network.
_NOT_KEPT = re.compile(
    r"auto_map|custom_pipelines|_implementation|transformers_weights|_name_or_path|use_pretrained_backbone"
    r"|id2label|label2id|num_labels|dtype$"
)
_INTERPOLATIONS = {2: "bilinear", 3: "bicubic"}  # Pillow's numbers
_NOT_FOLLOWED = ("do_color_quantize", "do_pad")


@contextmanager
def library() -> Iterator[Any]:
    """A block with transformers, in which it prints no progress bars or loading reports."""
    try:
        import transformers
    except ImportError:
        raise ConfigError(
            "This model needs Hugging Face transformers. Install it: pip install 'vitmask[transformers]'"
        ) from None
    logging = transformers.utils.logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


class Backbone(nn.Module):
    """A linear classifier on the pooled features of a model for which transformers has no classifier."""

    def __init__(self, backbone: Any, outputs: int, size: tuple[int, int]) -> None:
        super().__init__()
        self.backbone, self.config = backbone, backbone.config
        self.options = _forward_options(backbone, size)
        with torch.no_grad():
            width = self.eval().features(torch.zeros(1, 3, *size)).shape[1]
        self.classifier = nn.Linear(width, outputs)
        self.train()

    def features(self, images: Tensor) -> Tensor:
        output = self.backbone(pixel_values=images, **self.options)
        if (pooled := getattr(output, "pooler_output", None)) is not None:
            return pooled.flatten(1)
        last = output.last_hidden_state
        return last.mean(1) if last.ndim == 3 else last.flatten(2).mean(2)

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.features(images))


def design(config: dict[str, Any], source: str) -> dict[str, Any]:
    """The model settings for a config.json. It refuses what is no image model of transformers' own."""
    if config.get("quantization_config"):
        raise WeightsError(f"{source} is quantised, and so cannot be trained. Use its unquantised weights.")
    _model_class(_config(config["model_type"], {_CONFIG: config}, outputs=2))
    return {"name": PREFIX + config["model_type"], _CONFIG: _kept(config)}


def build(name: str, arguments: dict[str, Any], outputs: int) -> nn.Module:
    """A fresh model that maps images to a tensor of logits. `arguments` change keys of its config."""
    config = _config(name.removeprefix(PREFIX), arguments, outputs)
    size = to_2tuple(arguments.get("img_size") or _trained_size(config) or 224)
    kind, is_classifier = _model_class(config)
    try:
        with library():
            model = inner = kind.from_config(config)
        if is_classifier:
            vars(model)["forward"] = partial(_logits, model, **_forward_options(model, size))
        else:
            model = Backbone(inner, outputs, size)
    except Exception as error:
        raise ConfigError(
            f"transformers cannot build {name} as a classifier: {error!r:.300}. Check the model keys."
        ) from error
    vars(model)["img_size"] = size  # under timm's name, where our preprocessing looks
    if inner.supports_gradient_checkpointing:
        enable = inner.activation_checkpointing_enable
        vars(model)["set_grad_checkpointing"] = partial(enable, {"use_reentrant": False})
    return model


def classifier_layers(design: dict[str, Any]) -> set[str]:
    """The layers whose size is the number of classes."""
    configs = [_stored_config(design, outputs) for outputs in (2, 3)]
    kind, is_classifier = _model_class(configs[0])
    if not is_classifier:
        return {"classifier"}
    with library(), torch.random.fork_rng([]), torch.device("meta"):
        two, three = (kind.from_config(config).state_dict() for config in configs)
    return {key.rpartition(".")[0] for key in two if two[key].shape != three[key].shape}


def converted(
    design: dict[str, Any], state: dict[str, Tensor], source: str
) -> tuple[dict[str, Tensor], list[str]]:
    """A saved state dict with the keys of the model that `build` gives, and the keys that it has no use for.

    Layers between the backbone and the classifier, such as a pooler's norm, start fresh if they are missing.
    """
    head = classifier_layers(design)
    outputs = next((len(tensor) for key, tensor in state.items() if key.rpartition(".")[0] in head), 2)
    config = _stored_config(design, outputs)
    kind, is_classifier = _model_class(config)
    options = {"config": config, "state_dict": state, "dtype": torch.float32, "output_loading_info": True}
    try:
        with library(), torch.random.fork_rng([]):
            with torch.device("meta"):
                chosen = type(kind.from_config(config))
            torch.default_generator.manual_seed(0)  # so that every rank has the same fresh layers
            model, report = chosen.from_pretrained(None, **options)
    except Exception as error:
        raise WeightsError(
            f"transformers cannot load {source}: {error!r:.300}. Check that its config.json is its own."
        ) from error
    body = "" if model.base_model is model else model.base_model_prefix
    absent = {
        key
        for key in report["missing_keys"]
        if key.rpartition(".")[0] in head or (key.startswith(body) and "pooler." not in key)
    }
    prefix = "" if is_classifier else "backbone."
    found = {prefix + key: tensor for key, tensor in model.state_dict().items() if key not in absent}
    return found, sorted(report["unexpected_keys"])


def save(model: Any, classes: list[str] | None, folder: Path) -> None:
    """Write config.json and the weights of a model from `build`, as transformers does."""
    if classes:
        model.config.update(label_config(classes))
    with library():
        model.save_pretrained(folder)


def label_config(classes: Sequence[str]) -> dict[str, Any]:
    return {"id2label": dict(enumerate(classes)), "label2id": {name: n for n, name in enumerate(classes)}}


def class_names(labels: Mapping[Any, Any] | Sequence[Any] | None) -> list[str] | None:
    """The names in an `id2label` or a list. None if they are only the placeholders LABEL_0, LABEL_1..."""
    pairs = labels.items() if isinstance(labels, Mapping) else enumerate(labels or ())
    by_index = {str(index): str(name) for index, name in pairs}
    names = [by_index.get(str(index), f"LABEL_{index}") for index in range(len(by_index))]
    return None if all(re.fullmatch(r"LABEL_\d+", name) for name in names) else names


def processor_config(folder: Path) -> dict[str, Any]:
    """The settings of the image processor in a folder, with the defaults of its class filled in."""
    try:
        with library() as transformers:
            processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        return {"do_normalize": False} | processor.to_dict()  # which leaves out what is None
    except (OSError, ValueError) as error:
        raise WeightsError(
            f"transformers cannot read {folder / 'preprocessor_config.json'}: {error!r:.200}. Without that "
            "file, data.mean, data.std and data.crop_pct set the preprocessing."
        ) from error


def preprocessing(processor: dict[str, Any]) -> dict[str, Any]:
    """The fields of Preprocessing for an image processor's settings. Those missing are as a ViT has them."""
    if strange := [key for key in _NOT_FOLLOWED if processor.get(key)]:
        raise WeightsError(
            f"These weights' image processor has {strange[0]}, which vitmask cannot do. To use them without "
            "it, turn it off in a local copy of their preprocessor_config.json."
        )
    scale = 255 * processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 255
    mean, std = (
        np.broadcast_to(processor.get(key, 0.5) if processor.get("do_normalize", True) else off, 3)
        for key, off in (("image_mean", 0.0), ("image_std", 1.0))
    )
    # EfficientNet's subtracts 1 after rescaling, and divides by the deviation twice.
    mean = mean + bool(processor.get("rescale_offset") and processor.get("do_rescale", True))
    std = std * np.array(processor.get("image_std", 0.5) if processor.get("include_top") else 1)
    stated = {"mean": (mean / scale).tolist(), "std": (std / scale).tolist()}
    resized, squash = _sides(processor.get("size")), "shortest_edge" not in str(processor.get("size"))
    size = (processor.get("do_center_crop") and _sides(processor.get("crop_size"))) or resized
    crop_pct = _share(size[0], resized[0]) if size and resized else 1.0
    if "Levit" in processor.get("image_processor_type", ""):
        crop_pct = 0.875
    elif processor.get("crop_pct") and size:  # ConvNeXt's, which squashes large images and crops small ones
        squash = size[0] >= 384 and not processor.get("do_center_crop")
        crop_pct = 1.0 if squash else processor["crop_pct"]
    interpolation = _INTERPOLATIONS.get(processor.get("resample", 2), "bicubic")
    return stated | {"size": size, "interpolation": interpolation, "crop_pct": crop_pct, "squash": squash}


def processor_for(preprocessing: dict[str, Any], size: Sequence[int]) -> dict[str, Any]:
    """The content of a preprocessor_config.json that does what these fields of Preprocessing say."""
    height, width = (math.floor(side / preprocessing["crop_pct"]) for side in size)
    resized = {"height": height, "width": width}
    return {
        "image_processor_type": "BitImageProcessor",  # it can resize either way, and then crop
        "do_resize": True,
        "size": resized if preprocessing["squash"] else {"shortest_edge": max(height, width)},
        "resample": {name: n for n, name in _INTERPOLATIONS.items()}.get(preprocessing["interpolation"], 3),
        "do_center_crop": True,
        "crop_size": {"height": size[0], "width": size[1]},
        "image_mean": list(preprocessing["mean"]),
        "image_std": list(preprocessing["std"]),
    }


def _sides(size: Any) -> tuple[int, int] | None:
    if isinstance(size, Mapping):
        size = size.get("shortest_edge") or (size.get("height") and (size["height"], size["width"]))
    return to_2tuple(size) if size else None


def _share(part: int, whole: int) -> float:
    """part / whole, rounded so that dividing by it gives `whole` back."""
    share = min(part / whole, 1.0)
    return share if share == 1 or part / share >= whole else math.nextafter(share, 0)


def _kept(config: Any) -> Any:
    if not isinstance(config, Mapping):
        return config
    return {key: _kept(value) for key, value in config.items() if not _NOT_KEPT.search(key)}


def _config(model_type: str, arguments: dict[str, Any], outputs: int) -> Any:
    with library() as transformers:
        if model_type not in transformers.CONFIG_MAPPING:
            raise WeightsError(
                f"transformers {transformers.__version__} has no `{model_type}` model, and vitmask never "
                "runs a repository's own code. Upgrade transformers, or build the model with model._target_."
            )
        kind, stored = transformers.CONFIG_MAPPING[model_type], _kept(arguments.get(_CONFIG, {}))
        changes = {key: value for key, value in arguments.items() if key not in (_CONFIG, "img_size")}
        try:
            known = kind.from_dict(dict(stored)).to_dict()
            config = kind.from_dict(stored | _kept(changes) | {"num_labels": outputs})
        except Exception as error:
            raise ConfigError(f"transformers refuses this {model_type} config: {error!r:.300}") from error
    if stray := next((key for key in changes if key not in known or _NOT_KEPT.search(key)), None):
        close = " or ".join(f"model.{key}" for key in difflib.get_close_matches(stray, list(_kept(known))))
        raise ConfigError(
            f"model.{stray} is no key of transformers' {kind.__name__}. "
            + (f"Did you mean {close}?" if close else "Leave it out.")
        )
    if hasattr(config, "mask_ratio"):  # a masked autoencoder would hide patches from the classifier
        config.mask_ratio = 0.0
    return config


def _stored_config(design: dict[str, Any], outputs: int) -> Any:
    return _config(design["name"].removeprefix(PREFIX), {_CONFIG: design.get(_CONFIG, {})}, outputs)


def _model_class(config: Any) -> tuple[Any, bool]:
    """The Auto class that builds the model, and whether what it builds ends in a classifier."""
    with library() as transformers:
        if type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
            return transformers.AutoModelForImageClassification, True
        base = transformers.MODEL_MAPPING.get(type(config), None)
        if getattr(base, "main_input_name", None) == "pixel_values":
            return transformers.AutoModel, False
    raise WeightsError(
        f"`{config.model_type}` is no image classifier or image backbone of transformers. Give one for "
        "model.weights, such as facebook/dinov2-small."
    )


def _trained_size(config: Any) -> Any:
    return getattr(getattr(config, "vision_config", config), "image_size", None)


def _forward_options(model: Any, size: tuple[int, int]) -> dict[str, Any]:
    is_resized = to_2tuple(_trained_size(model.config) or size) != size
    can_resize = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
    return {"interpolate_pos_encoding": True} if is_resized and can_resize else {}


def _logits(model: Any, images: Tensor, **options: Any) -> Tensor:
    return type(model).forward(model, pixel_values=images, **options).logits
