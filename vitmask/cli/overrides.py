"""Let people type overrides as they would to any other program, and hand Hydra what its grammar needs."""

import os
import re
from dataclasses import dataclass

from vitmask.cli.short_form import address_of, attention_options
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
_LONG_FLAGS = {
    "-c": "--cfg",
    "-cd": "--config-dir",
    "-cn": "--config-name",
    "-cp": "--config-path",
    "-i": "--info",
    "-p": "--package",
}
_FLAGS_WITH_VALUES = {*_LONG_FLAGS.values(), "--experimental-rerun"}


@dataclass(frozen=True)
class CommandLine:
    """The arguments after a command's name: Hydra's flags, and overrides of the form KEY=VALUE."""

    flags: dict[str, str | None]
    overrides: list[str]

    @classmethod
    def parse(cls, arguments: list[str]) -> "CommandLine":
        flags: dict[str, str | None] = {}
        overrides, remaining = [], list(arguments)
        while remaining:
            name, equals, value = (argument := remaining.pop(0)).partition("=")
            if (name := _LONG_FLAGS.get(name, name)) in _FLAGS_WITH_VALUES:
                takes_next = not equals and remaining and not re.match(r"-|[\w.+]+=", remaining[0])
                flags[name] = remaining.pop(0) if takes_next else value or None
            elif argument.startswith("--") and equals:  # as `wandb agent` writes them
                overrides.append(f"{name[2:]}={'null' if value == 'None' else value}")
            elif argument.startswith("-"):
                flags[argument] = None
            elif equals or argument.startswith("~"):
                overrides.append(argument)
            else:
                raise ConfigError(
                    f"Cannot read '{argument}'. A setting is KEY=VALUE with no spaces, such as seed=1."
                )
        if folder := flags.get("--config-dir"):
            flags["--config-dir"] = folder = os.path.abspath(os.path.expanduser(folder))
            if not os.path.isdir(folder):
                raise ConfigError(
                    f"There is no folder {folder}. --config-dir holds groups such as experiment/."
                )
        return cls(flags, overrides)

    @property
    def keys(self) -> set[str]:
        return set(map(key_of, self.overrides))

    @property
    def is_sweep(self) -> bool:
        return bool({"-m", "--multirun", "hydra.mode=MULTIRUN"} & {*self.flags, *self.overrides})

    def value_of(self, key: str) -> str | None:
        values = [override.partition("=")[2] for override in self.overrides if key_of(override) == key]
        return values[-1] if values and values[-1] != "null" else None

    def written_flags(self) -> list[str]:
        return [name if value is None else f"{name}={value}" for name, value in self.flags.items()]

    def config_sources(self) -> list[str]:
        """The arguments that say where configs are found, which one job of a sweep needs to run alone."""
        flags = [flag for flag in self.written_flags() if flag.startswith("--config-")]
        return flags + [override for override in self.overrides if key_of(override) == "hydra.searchpath"]

    def for_hydra(self) -> list[str]:
        """The overrides, with the signs and quotes that Hydra needs, and those that they imply."""
        keys, implied = self.keys, []
        if "model.weights" in keys and not keys & {"model", "model.name", "model.follow_weights"}:
            implied.append("model.follow_weights=true")
        if "logger._target_" in keys and "logger" not in keys:
            implied.append("logger=none")
        return [self._rewritten(override) for override in (*self.overrides, *implied)]

    def _rewritten(self, override: str) -> str:
        key, value = key_of(override), override.partition("=")[2]
        if override.startswith("~"):
            return override
        if key == "attention":
            return f"attention={attention_options(value, self.flags.get('--config-dir'))}"
        if key in GROUPS:
            return f"{key}={'none' if value == 'null' and 'none' in GROUPS[key] else value}"
        if re.search("[/@]", key) or (
            "." not in key and key not in DEFAULTS
        ):  # a group of Hydra's or the user's
            return override
        if is_bare_text(override):
            is_one = key == "from_run" or key.startswith("hydra.") or os.path.exists(value)
            value = ",".join(map(quoted, value.split(",") if self.is_sweep and not is_one else [value]))
        is_new = key not in KNOWN_KEYS and (override.startswith("+") or key.startswith(_OPEN_KEYS))
        return f"{'++' * is_new}{key}={value}"


def as_typed(override: str) -> str:
    """Without the signs and the needless quotes that `for_hydra` adds."""
    key, _, value = (override := override.removeprefix("++")).partition("=")
    if key == "attention":
        return f"attention={','.join(map(address_of, value.split(',')))}"
    bare = f"{key}={value[1:-1]}"
    return bare if re.fullmatch(r"'[\w./:-]+'", value) and is_bare_text(bare) else override
