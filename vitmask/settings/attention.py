"""The `attention` section: which backend runs, and what it is called."""

from collections.abc import Mapping
from typing import Any, Literal, Self, get_args

from pydantic import model_validator

from vitmask.settings.validation import VARIANT_ARGUMENTS, OpenSection, require_within
from vitmask.targets import absolute_address, short_name

Softmax = Literal["sdpa", "reference", "masked_safe", "control"]
Variant = Literal["differential", "gated", "sinks", "relative_bias", "window", "sigmoid", "softcap", "linear"]
SOFTMAX_BACKENDS, VARIANTS = get_args(Softmax), get_args(Variant)
_MODIFIERS = ("score_mod", "mask_mod")


class AttentionSettings(OpenSection):
    """The backend, and in `arguments` its options, with `sites`, `variant` and `reference`."""

    section = "attention"

    name: Literal[Softmax, Variant, "flex", "custom"]
    fn: str | None
    label: str | None

    @model_validator(mode="before")
    @classmethod
    def _files_work_from_anywhere(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        return {**values, **{key: absolute_address(text) for key, text in addresses_in(values).items()}}

    @model_validator(mode="after")
    def _function_goes_with_custom(self) -> Self:
        if self.name == "custom" and not self.fn:
            raise ValueError("attention=custom needs attention.fn=pkg.module.name or path/file.py:name")
        if self.name != "custom" and self.fn:
            raise ValueError(f"attention.fn would be ignored by attention={self.name}; add attention=custom")
        return self

    @model_validator(mode="after")
    def _a_variants_arguments_are_within_limits(self) -> Self:
        if self.name in VARIANTS:
            require_within(self.section, self.arguments, VARIANT_ARGUMENTS)
        return self

    @property
    def title(self) -> str:
        return backend_title(self.plain())


def own_code(attention: Mapping[str, Any]) -> dict[str, str]:
    """The addresses of the user's code that a backend runs, by key."""
    keys = ("fn", *(_MODIFIERS if attention.get("name") == "flex" else ()))
    return {key: str(attention[key]) for key in keys if attention.get(key)}


def addresses_in(attention: Mapping[str, Any]) -> dict[str, str]:
    """Every address in the section, by key: the backend's own code, and its reference."""
    reference = attention.get("reference")
    return own_code(attention) | ({"reference": str(reference)} if reference else {})


def title_options(attention: Mapping[str, Any]) -> dict[str, Any]:
    """The options that set a backend apart in its title. How it is judged does not."""
    left_out = {*AttentionSettings.model_fields, "variant", "reference"}
    options = {key: value for key, value in attention.items() if key not in left_out}
    options |= {key: short_name(address) for key, address in own_code(attention).items() if key != "fn"}
    is_custom = attention.get("name") == "custom"
    return {
        key: value
        for key, value in options.items()
        if value is not None and (is_custom or value is not False)
    }


def backend_title(attention: Mapping[str, Any]) -> str:
    """A backend's name in reports, such as `reference+upcast`. The section need not be valid."""
    options = [
        key if value is True else f"{key}={value}" for key, value in sorted(title_options(attention).items())
    ]
    name = short_name(str(attention["fn"])) if attention.get("fn") else attention.get("name", "sdpa")
    return str(attention.get("label") or "+".join([name, *options]))
