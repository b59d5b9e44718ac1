"""The config as typed, checked values. docs/configuration.md explains each key."""

import difflib
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from vitmask.errors import ConfigError


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _absolute_if_local(weights: str) -> str:
    return _absolute(weights) if os.path.exists(_absolute(weights)) else weights


def _absolute_if_file(address: str) -> str:
    file, _, function = address.rpartition(":")
    return f"{_absolute(file)}:{function}" if file.endswith(".py") else address


def _precision_name(value: object) -> str:
    return {"32-true": "32", "bf16": "bf16-mixed", "16": "16-mixed"}.get(str(value), str(value))


Share = Annotated[float, Field(ge=0, le=1)]
Precision = Annotated[Literal["auto", "32", "bf16-mixed", "16-mixed"], BeforeValidator(_precision_name)]
Limit = Annotated[PositiveInt | None, BeforeValidator(lambda value: None if value == -1 else value)]
Colour = tuple[float, float, float]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)


class _OpenSection(_Section):
    """Its other keys are keyword arguments for the thing that it names."""

    model_config = ConfigDict(extra="allow")

    @property
    def arguments(self) -> dict[str, Any]:
        return {key: value for key, value in (self.model_extra or {}).items() if value is not None}


class AttentionSettings(_OpenSection):
    name: Literal["sdpa", "reference", "masked_safe", "control", "custom"] = "sdpa"
    fn: Annotated[str, AfterValidator(_absolute_if_file)] | None = None
    label: str | None = None

    @model_validator(mode="after")
    def _function_goes_with_custom(self) -> Self:
        if self.name == "custom" and not self.fn:
            raise ValueError("attention=custom needs attention.fn=pkg.module.name or path/file.py:name")
        if self.name != "custom" and self.fn:
            raise ValueError(f"attention.fn would be ignored by attention={self.name}; add attention=custom")
        return self

    @property
    def title(self) -> str:
        """The backend's name in reports, such as `reference+upcast`."""
        name = self.fn.replace(":", ".").rpartition(".")[2] if self.fn else self.name
        options = sorted(self.arguments.items())
        if self.name != "custom":
            options = [(key, value) for key, value in options if value is not False]
        return self.label or "+".join([name, *(k if v is True else f"{k}={v}" for k, v in options)])


class ModelSettings(_OpenSection):
    name: str = "vit_micro"
    weights: Annotated[str, AfterValidator(_absolute_if_local)] | None = None
    follow_weights: bool = False
    use_ema: bool = False
    new_head: bool = False
    num_classes: PositiveInt | None = None
    positions: Literal["timm", "sincos"] = "timm"
    pre_logits: bool = False
    init: Literal["timm", "big_vision"] = "timm"
    norm_eps: PositiveFloat | None = None
    grad_checkpointing: bool = False


class DataSettings(_Section):
    name: Literal["sample", "imagenet"] = "sample"
    root: Annotated[str, AfterValidator(_absolute)] | None = None
    batch_size: PositiveInt = 120
    workers: NonNegativeInt | None = None
    crop_pct: Annotated[float, Field(gt=0, le=1)] | None = None
    interpolation: Literal["bicubic", "bilinear"] | None = None
    mean: Colour | None = None
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    max_pixels: PositiveInt = 100_000_000
    max_unreadable: Share = 0.01

    @model_validator(mode="after")
    def _root_goes_with_imagenet(self) -> Self:
        if self.name == "imagenet" and not self.root:
            raise ValueError("data=imagenet needs data.root=PATH, the folder that holds train and val")
        if self.name == "sample" and self.root:
            raise ValueError("data.root would be ignored by the bundled sample; add data=imagenet")
        if self.root and not os.path.isdir(self.root):
            raise ValueError(f"there is no folder {self.root}; point data.root at the one with train and val")
        return self


class InputSettings(_Section):
    name: Literal["fixed", "native"] = "fixed"
    mask_queries: bool = False
    max_patches: PositiveInt | None = None

    @model_validator(mode="after")
    def _masks_go_with_native(self) -> Self:
        if self.name == "fixed" and (self.mask_queries or self.max_patches):
            raise ValueError("fixed crops have no padding, so this key would do nothing; add input=native")
        return self


class AugmentSettings(_Section):
    min_crop_area: Annotated[float, Field(gt=0, le=1)] | None = None
    flip: Share = 0.0
    rand_augment: Annotated[str, Field(pattern=r"^rand(-[a-z]+[0-9.]+)*$")] | None = None
    erase: Share = 0.0
    mixup: NonNegativeFloat = 0.0
    cutmix: NonNegativeFloat = 0.0
    label_smoothing: Share = 0.0
    repeats: PositiveInt = 1


class OptimSettings(_OpenSection):
    name: str = "adamw"
    lr: NonNegativeFloat = 1e-3
    min_lr: NonNegativeFloat = 0.0
    weight_decay: NonNegativeFloat = 0.05
    warmup_steps: NonNegativeInt | None = None
    warmup_epochs: NonNegativeFloat = 0.0
    clip_norm: PositiveFloat | None = None
    layer_decay: Share | None = None
    ema_decay: Share | None = None


class TrainerSettings(_Section):
    accelerator: Literal["auto", "cpu", "gpu", "cuda"] = "auto"
    devices: (
        PositiveInt | Literal[-1, "auto"] | Annotated[list[NonNegativeInt], Field(min_length=1)] | None
    ) = None
    num_nodes: PositiveInt | None = None
    precision: Precision = "auto"
    tf32: bool = False
    compile: bool | str = False
    max_epochs: PositiveFloat = 1.0
    max_steps: Limit = None
    accumulate_grad_batches: PositiveInt = 1
    val_check_interval: Annotated[int, Field(gt=0, strict=True)] | None = None
    log_every_n_steps: PositiveInt | None = None


class CheckpointSettings(_Section):
    every_n_steps: NonNegativeInt | None = None


class ProbeSettings(_Section):
    enabled: bool = True
    every_n_steps: PositiveInt | None = None


class LoggerSettings(_Section):
    name: Literal["wandb", "none"] = "none"
    project: str | None = None
    entity: str | None = None
    group: str | None = None


class Settings(_Section):
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    attention: AttentionSettings = AttentionSettings()
    model: ModelSettings = ModelSettings()
    data: DataSettings = DataSettings()
    input: InputSettings = InputSettings()
    augment: AugmentSettings = AugmentSettings()
    optim: OptimSettings = OptimSettings()
    trainer: TrainerSettings = TrainerSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    probes: ProbeSettings = ProbeSettings()
    logger: LoggerSettings = LoggerSettings()

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> "Settings":
        try:
            return cls.model_validate(config)
        except ValidationError as error:
            problems = {problem["loc"][:2]: _explain(problem) for problem in reversed(error.errors())}
            raise ConfigError("\n".join(reversed(problems.values()))) from None

    def plain(self) -> dict[str, Any]:
        """As JSON holds it."""
        return self.model_dump(mode="json")


def unknown_key(key: str) -> str:
    known = ["seed"]
    for section, values in Settings().plain().items():
        known += [f"{section}.{name}" for name in values] if isinstance(values, dict) else []
    close = [name for name in known if name.endswith(f".{key.rpartition('.')[2]}")]
    close = close or difflib.get_close_matches(key, known, n=2)
    remedy = f"Did you mean {' or '.join(close)}?" if close else "`vitmask train --cfg job` lists the keys."
    return f"There is no config key {key}. {remedy}"


def _explain(problem: Mapping[str, Any]) -> str:
    key = ".".join(map(str, problem["loc"][:2]))
    if problem["type"] == "extra_forbidden":
        return unknown_key(key)
    if problem["type"] == "value_error":
        return f"{problem['ctx']['error']}."
    return f"{key}={problem['input']} is not valid: {problem['msg'].replace('Input should', 'it should')}."
