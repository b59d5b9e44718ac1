"""The sections of the config, each with the type of its keys and the rules between them."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, StrictInt, model_validator

from vitmask.settings.attention import AttentionSettings
from vitmask.settings.keys import CONFIGS, map_strings, unknown_key
from vitmask.settings.trainer import TrainerSettings
from vitmask.settings.validation import (
    MAX_PATCHES,
    MAX_WORKERS,
    MODEL_ARGUMENTS,
    OPTIM_ARGUMENTS,
    Classes,
    Epochs,
    OpenSection,
    PositiveRate,
    PositiveShare,
    PositiveSteps,
    Rate,
    Section,
    Seed,
    Share,
    Side,
    Steps,
    require_within,
)
from vitmask.targets import absolute_address, short_name


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _absolute_if_local(weights: str) -> str:
    return _absolute(weights) if os.path.exists(_absolute(weights)) else weights


def _as_patterns(value: Any) -> Any:
    return [value] if isinstance(value, str) else None if value == [] else value


def _require_plausible_policy(policy: str) -> str:
    for option, most in {"n": 100, "p": 1, "m": 100, "mmax": 100}.items():
        if any(float(number) > most for number in re.findall(rf"-{option}(\d+\.?\d*)", policy)):
            raise ValueError(f"augment.rand_augment={policy} is not valid: {option} should be at most {most}")
    return policy


Folder = Annotated[str, AfterValidator(_absolute)]
Target = Annotated[str | None, Field(alias="_target_")]
Colour = tuple[float, float, float]
Mean = Annotated[float, Field(ge=-1000, le=1000)]
Deviation = Annotated[float, Field(gt=0, le=1000)]
Alpha = Annotated[float, Field(ge=0, le=1000)]
Policy = Annotated[str, Field(pattern=r"^rand(-[a-z]+[0-9.]+)*$"), AfterValidator(_require_plausible_policy)]


class ModelSettings(OpenSection):
    section = "model"

    name: str
    target: Target
    weights: Annotated[str, AfterValidator(_absolute_if_local)] | None
    follow_weights: bool
    use_ema: bool
    new_head: bool
    num_classes: Classes | None
    positions: Literal["timm", "sincos"]
    pre_logits: bool
    whitening_stem: bool
    stem_conv_channels: Annotated[int, Field(gt=0, le=4096)] | None
    init: Literal["timm", "big_vision", "mimetic"]
    norm_eps: PositiveShare | None
    grad_checkpointing: bool
    freeze: Annotated[list[str] | None, BeforeValidator(_as_patterns)]

    @property
    def title(self) -> str:
        return short_name(self.target) if self.target else self.name

    @model_validator(mode="after")
    def _timms_arguments_are_within_limits(self) -> Self:
        if not self.target:
            require_within(self.section, self.arguments, MODEL_ARGUMENTS)
        return self

    @model_validator(mode="after")
    def _channels_have_a_stem(self) -> Self:
        if self.stem_conv_channels and not self.whitening_stem:
            raise ValueError("model.stem_conv_channels needs model.whitening_stem=true, or else must be null")
        return self


class DataSettings(OpenSection):
    section = "data"

    name: Literal["sample", "imagenet", "folder", "custom"]
    target: Target
    root: Folder | None
    val_split: str | None
    val_fraction: Annotated[float, Field(gt=0, lt=1)] | None
    sample_val_images: Annotated[int, Field(gt=0, le=10_000)] | None
    label_column: Annotated[str, Field(coerce_numbers_to_str=True)] | None
    classes: Classes | Annotated[list[StrictInt | str], Field(min_length=1)] | None
    classes_are_indices: bool
    train_fraction: PositiveShare
    subset_seed: Seed
    batch_size: Annotated[int, Field(gt=0, le=2**20)]
    workers: Annotated[int, Field(ge=0, le=MAX_WORKERS)] | None
    image_size: Side | tuple[Side, Side] | None
    crop_pct: Annotated[float, Field(ge=0.05, le=1)] | None
    interpolation: Literal["bicubic", "bilinear"] | None
    mean: tuple[Mean, Mean, Mean] | None
    std: tuple[Deviation, Deviation, Deviation] | None
    exif_orientation: bool | None
    white_level: Annotated[float, Field(ge=1, le=2**32)] | None
    legacy_reading: bool
    max_pixels: Annotated[int, Field(gt=0, le=10**12)]
    max_unreadable: Share

    @property
    def arguments(self) -> dict[str, Any]:
        """The user's own function makes its own splits, so it gets `val_fraction` too."""
        is_passed_on = self.target and self.val_fraction
        return super().arguments | ({"val_fraction": self.val_fraction} if is_passed_on else {})

    @model_validator(mode="before")
    @classmethod
    def _own_data_is_called_custom(cls, values: Any) -> Any:
        is_own = isinstance(values, Mapping) and values.get("_target_")
        return {**values, "name": "custom"} if is_own else values

    @model_validator(mode="after")
    def _keys_go_with_their_source(self) -> Self:
        if self.val_split and self.name in ("sample", "custom"):
            raise ValueError("data.val_split names a folder in data.root, so it needs data=folder")
        if self.val_split and self.val_fraction:
            raise ValueError("data.val_split and data.val_fraction both choose what to validate on. Set one")
        if self.target:
            return self
        self.refuse_arguments()
        if self.name != "sample" and not self.root:
            raise ValueError(f"data={self.name} needs data.root=PATH, the folder that holds train and val")
        if self.name != "sample" and self.sample_val_images:
            raise ValueError(
                "data.sample_val_images is for the sample; set trainer.limit_val_batches instead"
            )
        if self.name == "sample" and self.root:
            raise ValueError(
                "data.root would be ignored by the bundled sample; add data=imagenet or data=folder"
            )
        if self.root and not os.path.isdir(self.root):
            raise ValueError(f"there is no folder {self.root}; point data.root at the one with train and val")
        return self


class InputSettings(Section):
    section = "input"

    name: Literal["fixed", "native"]
    mask_queries: bool
    max_patches: Annotated[int, Field(gt=0, le=MAX_PATCHES)] | None

    @model_validator(mode="after")
    def _masks_go_with_native(self) -> Self:
        if self.name == "fixed" and (self.mask_queries or self.max_patches):
            raise ValueError("fixed crops have no padding, so this key would do nothing; add input=native")
        return self


class AugmentSettings(Section):
    section = "augment"

    min_crop_area: PositiveShare | None
    pad: Annotated[int, Field(ge=0, le=1024)]
    flip: Share
    rand_augment: Policy | None
    on_device: bool
    erase: Share
    mixup: Alpha
    cutmix: Alpha
    label_smoothing: Share
    sizes: Annotated[list[Side], Field(min_length=1, max_length=1024)] | None
    repeats: Annotated[int, Field(gt=0, le=1024)]


class OptimSettings(OpenSection):
    section = "optim"

    name: str
    lr: Rate
    min_lr: Rate
    lr_shape: Literal["cosine", "linear"]
    lr_hold: Annotated[float, Field(ge=0, lt=1)]
    weight_decay: Rate
    warmup_steps: Steps | None
    warmup_epochs: Epochs
    clip_norm: PositiveRate | None
    layer_decay: Share | None
    ema_decay: Share | None

    @model_validator(mode="after")
    def _rate_falls_and_arguments_are_within_limits(self) -> Self:
        if self.min_lr > self.lr:
            raise ValueError(
                f"optim.min_lr={self.min_lr:g} is above optim.lr={self.lr:g}, so the rate would rise to the "
                "end. Lower optim.min_lr"
            )
        require_within(self.section, self.arguments, OPTIM_ARGUMENTS)
        return self


class CheckpointSettings(Section):
    section = "checkpoint"

    every_n_steps: Steps | None
    keep_last: Steps
    monitor: str | None
    mode: Literal["auto", "min", "max"]
    trust_pickles: bool


class ProbeSettings(Section):
    section = "probes"

    enabled: bool
    every_n_steps: PositiveSteps | None


class SweepSettings(Section):
    section = "sweep"

    parallel: Literal["auto"] | Annotated[StrictInt, Field(ge=1, le=1024)] | None
    max_seeds: Annotated[StrictInt, Field(ge=2, le=1000)] | None
    margin: Annotated[float, Field(gt=0, le=100)]


class LoggerSettings(OpenSection):
    section = "logger"

    name: str
    target: Target
    project: str | None
    entity: str | None
    group: str | None

    @property
    def mirrors_to_wandb(self) -> bool:
        return self.name == "wandb"

    def lightning_loggers(self) -> dict[str, dict[str, Any]]:
        """The config of each Lightning logger, by its key."""
        named = {name: value for name, value in self.arguments.items() if _names_target(value)}
        loggers = {f"logger.{name}": config for name, config in named.items()}
        if self.target:
            taken = {*named, *(("name", "project", "entity", "group") if self.mirrors_to_wandb else ())}
            loggers["logger"] = {key: value for key, value in self.changed().items() if key not in taken}
        return loggers

    @model_validator(mode="after")
    def _every_key_has_a_logger(self) -> Self:
        if self.target:
            return self
        if self.name not in ("wandb", "none"):
            raise ValueError(f"logger.name={self.name} names no logger. Choose one with logger={self.name}")
        for name, value in self.arguments.items():
            if isinstance(value, dict):
                _require_target("logger", name, value)
            else:
                raise ValueError(f"{unknown_key(f'logger.{name}')} A logger's own go under logger.NAME.")
        return self


def _names_target(value: Any) -> bool:
    return isinstance(value, dict) and bool(value.get("_target_"))


def _require_target(section: str, name: str, config: Any) -> None:
    if not _names_target(config):
        offered = (CONFIGS / section / f"{name}.yaml").exists()
        remedy = (
            f"{section}={name}" if offered else f"{section}.{name}._target_=pkg.Class or path/file.py:Class"
        )
        raise ValueError(f"{section}.{name} does not say what to build. Add {remedy}")


def _enabled_callbacks(callbacks: Any) -> dict[str, Any]:
    if not isinstance(callbacks or {}, dict):
        raise ValueError("callbacks go by name, not in a list. Write callbacks.NAME._target_=pkg.Class")
    enabled = {name: config for name, config in (callbacks or {}).items() if config is not None}
    for name, config in enabled.items():
        _require_target("callbacks", "NAME" if name == "_target_" else name, config)
    return enabled


class Settings(Section):
    """The whole config of one job."""

    seed: Seed
    from_run: Folder | None
    attention: AttentionSettings
    model: ModelSettings
    data: DataSettings
    input: InputSettings
    augment: AugmentSettings
    optim: OptimSettings
    trainer: TrainerSettings
    checkpoint: CheckpointSettings
    probes: ProbeSettings
    sweep: SweepSettings
    logger: LoggerSettings
    callbacks: Annotated[dict[str, Any], BeforeValidator(_enabled_callbacks)]

    @model_validator(mode="after")
    def _something_logs_the_monitor(self) -> Self:
        scores = [f"val/{name}" for name in ("top1", "top5", "loss")]
        scores += [score.replace("/", "/ema_") for score in scores if self.optim.ema_decay]
        # What a callback logs is known only once it has.
        if not self.callbacks and self.checkpoint.monitor not in (None, *scores, "train/loss"):
            raise ValueError(
                f"Nothing logs checkpoint.monitor={self.checkpoint.monitor}. Choose {' or '.join(scores)}"
            )
        return self

    @model_validator(mode="before")
    @classmethod
    def _targets_work_from_anywhere(cls, config: Any) -> Any:
        return map_strings(config, lambda key, text: absolute_address(text) if key == "_target_" else text)
