"""The config's keys, written as `section.key`, and their defaults from configs/base.yaml."""

import difflib
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml

CONFIGS = next(
    folder  # inside the package in a wheel, and beside it in a checkout
    for folder in (Path(__file__).resolve().parents[up] / "configs" for up in (1, 2))
    if (folder / "base.yaml").exists()
)
DEFAULTS: dict[str, Any] = yaml.safe_load((CONFIGS / "base.yaml").read_bytes())


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested dicts as one dict with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


KNOWN_KEYS = list(flatten(DEFAULTS))


def map_strings(config: Any, change: Callable[[str, str], str], key: str = "") -> Any:
    """A copy of nested dicts and lists, with `change(key, text)` in place of each string."""
    if isinstance(config, Mapping):
        return {name: map_strings(value, change, name) for name, value in config.items()}
    if isinstance(config, list):
        return [map_strings(value, change, key) for value in config]
    return change(key, config) if isinstance(config, str) else config


def targets_in(config: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that name code, or hold a list in which something does."""
    found: dict[str, Any] = {}
    for name, value in config.items():
        key = repr(name) if not re.fullmatch(r"[\w-]+", str(name)) else name  # or "a.b" could hide a's b
        if isinstance(value, Mapping):
            found |= {f"{key}.{inner}": target for inner, target in targets_in(value).items()}
        elif value and (name == "_target_" or (isinstance(value, list) and "_target_" in repr(value))):
            found[key] = value
    return found


def differing_keys(*flat_configs: Mapping[str, Any]) -> list[str]:
    """The keys on which the configs do not all agree."""
    keys = sorted({key for config in flat_configs for key in config})
    return [
        key for key in keys if any(config.get(key) != flat_configs[0].get(key) for config in flat_configs)
    ]


def unknown_key(key: str) -> str:
    """The message for a key that does not exist, with the likeliest one that does."""
    close = [name for name in KNOWN_KEYS if name.endswith(f".{key.rpartition('.')[2]}")]
    close = close or difflib.get_close_matches(key, KNOWN_KEYS, n=2)
    remedy = f"Did you mean {' or '.join(close)}?" if close else "`vitmask train --cfg job` lists the keys."
    return f"There is no config key {key}. {remedy}"
