"""What all sections of the settings share: defaults from YAML, and errors that name the key."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from vitmask.errors import ConfigError
from vitmask.settings.keys import DEFAULTS, unknown_key
from vitmask.settings.limits import leaves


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
        """Raises ConfigError, with a line for each wrong key."""
        try:
            return cls.model_validate(config)
        except ValidationError as error:
            lines: dict[str, str] = {}
            for problem in error.errors():
                key = ".".join([str(part) for part in (cls.section, *problem["loc"]) if part][:2])
                lines.setdefault(key, _explain(key, problem))
            raise ConfigError("\n".join(lines.values())) from None

    def plain(self) -> dict[str, Any]:
        """As JSON holds it."""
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
        return {key: value for key, value in (self.model_extra or {}).items() if value is not None}

    def refuse_arguments(self) -> None:
        for key in self.model_extra or {}:
            raise ValueError(unknown_key(f"{self.section}.{key}"))


def _count_bools(value: Any) -> int:
    return sum(isinstance(leaf, bool) for leaf in leaves(value))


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
