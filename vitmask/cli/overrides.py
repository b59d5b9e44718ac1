"""A command line of Hydra's flags and KEY=VALUE overrides, which Hydra's own parsers read.

Only two things are added on the way: quotes around paths and names, and the `++` of a key that is new.
"""

import argparse
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, Override, RangeSweep
from hydra.errors import OverrideParseException

from vitmask.cli._compat import get_args_parser
from vitmask.errors import ConfigError
from vitmask.runs.commands import is_bare_text, key_of, quoted
from vitmask.settings.keys import CONFIGS, DEFAULTS, KNOWN_KEYS
from vitmask.settings.trainer import REFUSED

GROUPS = {
    folder.name: sorted(option.stem for option in folder.glob("*.yaml"))
    for folder in sorted(CONFIGS.iterdir())
    if any(folder.glob("*.yaml"))
}
# Their keys vary with what they name, so Hydra adds any, and the settings refuse what is wrong.
_OPEN_KEYS = (
    *(f"{section}." for section in ("attention", "callbacks", "data", "logger", "model", "optim")),
    *(f"trainer.{key}" for key in (*REFUSED, "profiler.", "strategy.", "max_time.")),
)
_PARSER = OverridesParser.create()


class CommandLine:
    """The arguments after a command's name.

    Attributes:
        options: Hydra's flags, as its argparse parser gives them.
        typed: The overrides as the user wrote them.
        overrides: Those and the ones that they imply, as Hydra gets them.
        parsed: The same, as Hydra's typed values.
    """

    def __init__(self, arguments: list[str]) -> None:
        self.options, self.typed = _split(arguments)
        self.keys = set(map(key_of, self.typed))
        lists_values = self.options.multirun or "hydra.mode=MULTIRUN" in self.typed
        self.parsed = [_parse(override, lists_values) for override in (*self.typed, *_implied(self.keys))]
        self.overrides = [str(override.input_line) for override in self.parsed]
        if any(isinstance(choice, list) for choice in self.values_of("attention")):
            raise ConfigError(
                "attention=[...] is a list, and a run has one backend. To compare several, leave out the "
                "brackets and add -m."
            )

    @property
    def flags(self) -> dict[str, Any]:
        """The flags that were given, by their long names."""
        return {f"--{name.replace('_', '-')}": value for name, value in vars(self.options).items() if value}

    @property
    def config_flags(self) -> list[str]:
        """The flags that say where configs are found."""
        return [f"{flag}={value}" for flag, value in self.flags.items() if flag.startswith("--config-")]

    @property
    def swept(self) -> list[Override]:
        """The overrides that give several values."""
        return [override for override in self.parsed if override.is_sweep_override()]

    def values_of(self, key: str) -> list[Any]:
        """What the last override of `key` lists or gives. It is empty if there is none."""
        values = [override.value() for override in self.parsed if override.key_or_group == key][-1:]
        if values and isinstance(values[0], ChoiceSweep):
            return [getattr(choice, "text", choice) for choice in values[0].list]
        return values

    def count_jobs(self, params: Mapping[str, Any]) -> int:
        """The size of the grid, without listing it. `params` are those of `hydra.sweeper`."""
        listed = _PARSER.parse_overrides([f"{key}={values}" for key, values in params.items()])
        jobs = 1
        for values in {each.get_key_element(): each.value() for each in (*listed, *self.parsed)}.values():
            if isinstance(values, RangeSweep) and values.step:
                jobs *= max(1, math.ceil(((values.stop or 0) - (values.start or 0)) / values.step))
            elif isinstance(values, ChoiceSweep):
                jobs *= len(values.list)
        return jobs


def as_typed(override: str) -> str:
    """An override as a user would write it: without `++`, and without quotes or escapes that it can spare."""
    override = override.removeprefix("++")
    if isinstance(value := _PARSER.parse_override(override).value(), str):
        bare = f"{override.partition('=')[0]}={value}"
        with suppress(ConfigError):
            if _parse(bare, lists_values=True).value() == value:
                return bare
    return override


def _split(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = get_args_parser()
    parser.allow_abbrev = parser.exit_on_error = False
    try:
        options, rest = parser.parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise ConfigError(f"Cannot read {error}. `vitmask train --hydra-help` lists the flags.") from None
    if options.config_dir:
        options.config_dir = folder = os.path.abspath(os.path.expanduser(options.config_dir))
        if not os.path.isdir(folder):
            raise ConfigError(f"There is no folder {folder}. --config-dir holds groups such as experiment/.")
    return options, [_as_override(argument) for argument in (*vars(options).pop("overrides"), *rest)]


def _as_override(argument: str) -> str:
    key, equals, value = argument.partition("=")
    if key.startswith("--") and equals:  # as `wandb agent` writes them
        return f"{key[2:]}={'null' if value == 'None' else value}"
    if key.startswith("-"):
        raise ConfigError(f"This command has no option {argument}. Add --help to see what it takes.")
    if not equals and not key.startswith("~"):
        raise ConfigError(f"Cannot read '{argument}'. A setting is KEY=VALUE with no spaces, such as seed=1.")
    return argument


def _implied(keys: set[str]) -> list[str]:
    implied = []
    if "model.weights" in keys and not keys & {"model", "model.name", "model.follow_weights"}:
        implied.append("model.follow_weights=true")
    if "logger._target_" in keys and "logger" not in keys:
        implied.append("logger=none")
    return implied


def _parse(typed: str, lists_values: bool) -> Override:
    """With `lists_values`, a comma separates the values of a sweep. Otherwise it may be part of a path."""
    key, value = key_of(typed), typed.partition("=")[2]
    spellings = [typed if typed.startswith("~") else f"{_signed(typed)}={_value(typed, lists_values)}"]
    if key == "attention" and ".py:" in value:  # a path with an accent, a bracket or a ~
        spellings.append(f"attention={','.join(map(quoted, value.split(',')))}")
    for spelling in spellings:
        with suppress(OverrideParseException):
            return _PARSER.parse_overrides([spelling])[0]
    raise ConfigError(f"Cannot read {typed}. Quote a value with unusual characters: key=\"'a b'\".")


def _signed(override: str) -> str:
    """The override's key, with `++` if it is new to an open section, and with no sign if it exists."""
    key = key_of(override)
    if key in GROUPS or key in KNOWN_KEYS:
        return key
    if "/" in key or "@" in key or ("." not in key and key not in DEFAULTS):  # Hydra's group, or the user's
        return override.partition("=")[0]
    return f"++{key}" if override.startswith("+") or key.startswith(_OPEN_KEYS) else key


def _value(override: str, lists_values: bool) -> str:
    """The override's value, in quotes if it is a path or a name."""
    key, value = key_of(override), override.partition("=")[2]
    if value == "null" and "none" in GROUPS.get(key, ()):
        return "none"
    if not is_bare_text(override):
        return value
    value = os.path.expanduser(value) if key.startswith("hydra.") else value
    is_one = not lists_values or key == "from_run" or key.startswith("hydra.") or os.path.exists(value)
    return ",".join(map(quoted, [value] if is_one else value.split(",")))
