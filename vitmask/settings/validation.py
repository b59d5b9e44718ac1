"""How a section of the config is checked: defaults, limits of numbers, and errors that name the key.

Each limit lies above anything real, so that only a typing error meets it.
"""

import math
from collections.abc import Iterator, Mapping
from fnmatch import fnmatch
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from vitmask.errors import ConfigError
from vitmask.settings.keys import DEFAULTS, unknown_key

MAX_STEPS, MAX_EPOCHS = 10**12, 10**9
MAX_CLASSES, MAX_PATCHES, MAX_SIDE = 1_000_000, 262_144, 16_384
MAX_DEVICES, MAX_WORKERS = 256, 512

Share = Annotated[float, Field(ge=0, le=1)]
PositiveShare = Annotated[float, Field(gt=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Steps = Annotated[int, Field(ge=0, le=MAX_STEPS)]
PositiveSteps = Annotated[int, Field(gt=0, le=MAX_STEPS)]
Epochs = Annotated[float, Field(ge=0, le=MAX_EPOCHS)]
Classes = Annotated[int, Field(gt=0, le=MAX_CLASSES)]
Side = Annotated[int, Field(gt=0, le=MAX_SIDE)]
# These take no memory, and an absurd one is the usual way to provoke a NaN. float32 must hold them.
Rate = Annotated[float, Field(ge=0, le=3e38)]
PositiveRate = Annotated[float, Field(gt=0, le=3e38)]

Bounds = tuple[type, float, float]  # bool, int or float, the least and the most

# For the keys that are passed on. The first pattern that fits a key holds for it, or for its items.
MODEL_ARGUMENTS: dict[str, Bounds] = {
    "depth": (int, 1, 2048),
    "depths": (int, 0, 2048),
    "layers": (int, 0, 2048),
    "depth_*only": (int, 0, 2048),
    "num_heads": (int, 1, 1024),
    "embed_dim*": (int, 1, 65_536),
    "img_size": (int, 1, MAX_SIDE),
    "patch_size": (int, 1, 1024),
    "window_size": (int, 0, MAX_SIDE),
    "reg_tokens": (int, 0, 4096),
    "in_chans": (int, 3, 3),  # images are read as RGB
    "mlp_ratio*": (float, 0.01, 64),
    "*drop*rate": (float, 0, 1),
}
OPTIM_ARGUMENTS: dict[str, Bounds] = {
    "betas": (float, 0, 1),
    "beta[123]": (float, 0, 1),
    "momentum": (float, 0, 1),
    "eps": (float, 0, 1),
}
VARIANT_ARGUMENTS: dict[str, Bounds] = {
    "size": (int, 0, MAX_SIDE),
    "grid": (int, 1, 1024),
    "cap": (float, 0, 10**9),
    "theta": (float, 0, 10**9),
    "share": (float, 0, 1),
    "mixed": (bool, False, True),
    "halve_heads": (bool, False, True),
}
_ANY_OTHER_INTEGER = 10**7


class Section(BaseModel):
    """One top-level key of the config. A key that is left out takes its value from configs/base.yaml."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False, defer_build=True
    )
    section: ClassVar[str] = ""  # empty for the whole config

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, values: Any) -> Any:
        return {**DEFAULTS.get(cls.section, DEFAULTS), **values} if isinstance(values, Mapping) else values

    @field_validator("*", mode="wrap")
    @classmethod
    def _true_is_no_number(cls, value: Any, parse: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        parsed = parse(value)
        if not isinstance(parsed, Section) and _count_bools(parsed) < _count_bools(value):
            key = f"{cls.section}.{info.field_name}".lstrip(".")
            raise ValueError(f"{key}={str(value).lower()} is not valid: it should be a number")
        return parsed

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> Self:
        """The checked section. Raises ConfigError, with a line for each wrong key."""
        try:
            return cls.model_validate(config)
        except ValidationError as error:
            lines: dict[str, str] = {}
            for problem in error.errors():
                key = ".".join([str(part) for part in (cls.section, *problem["loc"]) if part][:2])
                lines.setdefault(key, _explain(key, problem))
            raise ConfigError("\n".join(lines.values())) from None

    def plain(self) -> dict[str, Any]:
        """The section as a dict of JSON's types."""
        return self.model_dump(mode="json", by_alias=True)

    def changed(self) -> dict[str, Any]:
        """The keys that are neither null nor at their default."""
        defaults = DEFAULTS[self.section]
        return {key: value for key, value in self.plain().items() if value not in (None, defaults.get(key))}


class OpenSection(Section):
    """A section whose other keys are keyword arguments for the thing that it names."""

    model_config = ConfigDict(extra="allow")

    @property
    def arguments(self) -> dict[str, Any]:
        """The other keys, unless they are null."""
        return {key: value for key, value in (self.model_extra or {}).items() if value is not None}

    def refuse_arguments(self) -> None:
        for key in self.model_extra or {}:
            raise ValueError(unknown_key(f"{self.section}.{key}"))


def require_within(section: str, arguments: Mapping[str, Any], limits: Mapping[str, Bounds]) -> None:
    """Raises ValueError for the first argument that is past its limits."""
    for key, value in arguments.items():
        bounds = next((bounds for pattern, bounds in limits.items() if fnmatch(key, pattern)), None)
        for item in _leaves(value):
            if (wanted := _misfit(item, bounds)) is not None:
                raise ValueError(f"{section}.{key}={value} is not valid: it should be {wanted}")


def _leaves(value: Any) -> Iterator[Any]:
    """The value itself, or all that its lists and dicts hold."""
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif value is not None:
        yield value


def _misfit(value: Any, bounds: Bounds | None) -> str | None:
    """The words for what the value should be. None if it is within the bounds."""
    if bounds is None:
        if isinstance(value, float) and math.isnan(value):
            return "a number"
        is_huge = isinstance(value, int) and abs(value) > _ANY_OTHER_INTEGER
        return f"at most {_ANY_OTHER_INTEGER:,} in size, or be written as a float" if is_huge else None
    kind, least, most = bounds
    if kind is bool:
        return None if isinstance(value, bool) else "true or false"
    if type(value) in (int, kind) and least <= value <= most:
        return None
    return f"{least}" if least == most else f"a {'whole ' * (kind is int)}number from {least:,} to {most:,}"


def _count_bools(value: Any) -> int:
    return sum(isinstance(leaf, bool) for leaf in _leaves(value))


def _explain(key: str, problem: Mapping[str, Any]) -> str:
    if problem["type"] == "extra_forbidden":
        return unknown_key(key)
    if problem["type"] == "value_error":
        message = str(problem["ctx"]["error"])
        return message if message.endswith((".", "?")) else f"{message}."
    wanted = problem["msg"].replace("Input should", "it should")
    if "le" in problem.get("ctx", {}):
        most = problem["ctx"]["le"]
        wanted = f"it should be at most {f'{most:,.0f}' if most < 1e15 else f'{most:g}'}"
    return f"{key}={problem['input']} is not valid: {wanted}."
