"""What all sections of the settings share: defaults from YAML, and errors that name the key."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from vitmask.errors import ConfigError
from vitmask.settings.keys import DEFAULTS, unknown_key


class Section(BaseModel):
    """One top-level key of the config. A key that is left out takes its value from configs/base.yaml."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)
    section: ClassVar[str] = ""  # empty for the whole config

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, values: Any) -> Any:
        return {**DEFAULTS.get(cls.section, DEFAULTS), **values} if isinstance(values, Mapping) else values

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


def _explain(key: str, problem: Mapping[str, Any]) -> str:
    if problem["type"] == "extra_forbidden":
        return unknown_key(key)
    if problem["type"] == "value_error":
        message = str(problem["ctx"]["error"])
        return message if message.endswith((".", "?")) else f"{message}."
    return f"{key}={problem['input']} is not valid: {problem['msg'].replace('Input should', 'it should')}."
