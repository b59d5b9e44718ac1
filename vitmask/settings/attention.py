"""The `attention` section: which backend runs, and what it is called.

A stack such as `rope+gated` is several backends, its members, of which each wraps the next. One of built-ins
is spelled out in `name`. One with code of the user's is in `fn`, so that `name` never runs any.
"""

import os
from collections.abc import Mapping
from typing import Any, Self

from pydantic import model_validator

from vitmask.backend_names import MODIFIERS, RESERVED, VARIANTS, split_stack, wrong_member
from vitmask.redaction import without_secrets
from vitmask.settings.keys import map_strings
from vitmask.settings.validation import VARIANT_ARGUMENTS, OpenSection, require_within
from vitmask.targets import absolute_address, expand_home, is_address, short_name

_ON_BY_DEFAULT = ("halve_heads",)


class AttentionSettings(OpenSection):
    """The backend, and in `arguments` its options, with `sites`, `variant` and `reference`."""

    section = "attention"

    name: str
    fn: str | None
    label: str | None

    @model_validator(mode="before")
    @classmethod
    def _files_work_from_anywhere(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        absolute = {
            key: "+".join(map(absolute_address, split_stack(text) if key == "fn" else [text]))
            for key, text in addresses_in(values).items()
        }
        return {**values, **absolute}

    @model_validator(mode="after")
    def _members_exist(self) -> Self:
        if any(map(is_address, split_stack(self.name))):
            raise ValueError(
                f"attention.name={self.name} is not valid: it takes only built-in backends. Choose your own "
                f"with attention={self.name}, or in a YAML file with `name: custom` and `fn: {self.name}`"
            )
        if self.name == "custom" and not self.fn:
            raise ValueError("attention=custom needs attention.fn=pkg.module.name or path/file.py:name")
        if self.name != "custom" and self.fn:
            raise ValueError(f"attention.fn would be ignored by attention={self.name}; add attention=custom")
        if (len(self.members) > 1 or not self.fn) and (problem := wrong_member(self.members)):
            raise ValueError(f"attention.{'fn' if self.fn else 'name'}={self.fn or self.name}: {problem}")
        return self

    @model_validator(mode="after")
    def _options_fit(self) -> Self:
        options = [key for key in self.arguments if key not in RESERVED]
        if self.name == "stock" and options:
            raise ValueError(
                f"attention=stock leaves the model as it is, so attention.{options[0]} would be ignored. "
                "Leave it out, or choose a backend that takes it"
            )
        if "inner" in options and (len(self.members) > 1 or not self.fn):
            raise ValueError(
                "attention.inner is no option. Write what is wrapped after a +, as in gated+sdpa"
            )
        if not self.fn and set(self.members) & set(VARIANTS):  # the user's code may mean other things
            require_within(self.section, self.arguments, VARIANT_ARGUMENTS)
        return self

    @property
    def arguments(self) -> dict[str, Any]:
        return map_strings(super().arguments, lambda _, text: expand_home(text))

    @property
    def members(self) -> list[str]:
        return split_stack(self.fn or self.name)

    @property
    def title(self) -> str:
        return backend_title(self.plain())


def members_of(attention: Mapping[str, Any]) -> list[str]:
    """A section's backends, from the outside in: names of built-ins, and addresses of the user's code."""
    return split_stack(str(attention.get("fn") or attention.get("name", "sdpa")))


def own_code(attention: Mapping[str, Any]) -> dict[str, str]:
    """The keys that name code of the user's that a backend runs, with their values. `fn` may be a stack."""
    keys = ("fn", *(MODIFIERS if "flex" in (attention.get("name"), *members_of(attention)) else ()))
    return {key: str(attention[key]) for key in keys if attention.get(key)}


def addresses_in(attention: Mapping[str, Any]) -> dict[str, str]:
    """Every address in the section, by key: the backend's own code, and its reference."""
    reference = attention.get("reference")
    return own_code(attention) | ({"reference": str(reference)} if reference else {})


def title_options(attention: Mapping[str, Any]) -> dict[str, Any]:
    """The options that set a backend apart in its title. How it is judged does not."""
    left_out = {*AttentionSettings.model_fields, "variant", "reference"}
    options = {key: value for key, value in without_secrets(attention).items() if key not in left_out}
    options |= {key: short_name(address) for key, address in own_code(attention).items() if key != "fn"}
    is_custom = attention.get("name") == "custom"
    return {
        key: value
        for key, value in options.items()
        if value is not None and (is_custom or value is not False or key in _ON_BY_DEFAULT)
    }


def backend_title(attention: Mapping[str, Any]) -> str:
    """A backend's name in reports, such as `reference+upcast`. The section need not be valid."""
    options = [
        key if value is True else f"{key}={value}" for key, value in sorted(title_options(attention).items())
    ]
    members = members_of(attention)
    # A stack keeps its files' names, since `Mine+gated` is the title of Mine with attention.gated=true.
    names = [os.path.basename(member) if len(members) > 1 else short_name(member) for member in members]
    return str(attention.get("label") or "+".join([*names, *options]))
