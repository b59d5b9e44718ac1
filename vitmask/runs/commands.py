"""Writing KEY=VALUE overrides that Hydra's grammar reads back unchanged, to run or to print."""

import json
import re
import shlex
from pathlib import Path
from typing import Any

from vitmask.redaction import REFERENCE
from vitmask.settings.keys import map_strings

# Their values are paths or names, whatever characters they hold.
_TEXT_KEYS = {
    "attention.fn",
    "attention.label",
    "attention.mask_mod",
    "attention.score_mod",
    "checkpoint.monitor",
    "data.root",
    "data.val_split",
    "from_run",
    "hydra.run.dir",
    "hydra.sweep.dir",
    "logger.entity",
    "logger.group",
    "logger.project",
    "model.weights",
}


def key_of(override: str) -> str:
    """The key of `key=value`, without Hydra's `+` or `~`."""
    return override.partition("=")[0].lstrip("+~")


def is_bare_text(override: str) -> bool:
    """Whether the override gives a path or a name, without quotes."""
    key, value = key_of(override), override.partition("=")[2]
    is_file = key == "attention.reference" and ".py:" in value
    is_text = key in _TEXT_KEYS or is_file or key.endswith("._target_") or value.startswith("~/")
    return is_text and value not in ("null", "") and value[0] not in "'\""


def quoted(text: str) -> str:
    """The text as one string for Hydra, whatever commas or accents it holds. `${...}` still works."""
    if text == "null":
        return text
    escaped = re.sub(r"(\\*)('|$)", lambda match: match[1] * 2 + ("\\'" if match[2] else ""), text)
    return f"'{escaped}'"


def written(value: Any) -> str:
    """A config value as an override gives it."""
    if isinstance(value, list):
        return f"[{','.join(map(written, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{written(item)}' for key, item in value.items())}}}"
    if isinstance(value, str):
        is_plain = re.fullmatch(r"[A-Za-z_/][\w./:@-]*", REFERENCE.sub("x", value))
        return value if is_plain else quoted(value)
    return json.dumps(value)


def for_shell(key: str, value: object) -> str:
    """`key=value` as it is typed in a shell, for a path or any other value, so that it is read back as is."""
    text = str(value) if isinstance(value, Path) else value
    is_bare = isinstance(text, str) and is_bare_text(f"{key}={text}") and not re.search(r"[,\\]|\$\{", text)
    return shlex.quote(f"{key}={text if is_bare else written(literal(text))}")


def literal(config: Any) -> Any:
    """A copy with each `${` escaped, so that OmegaConf does not take resolved text for an interpolation."""
    return map_strings(config, lambda _, text: re.sub(r"(\\*)\$\{", r"\1\1\\${", text))


def as_one_value(override: str) -> str:
    """The override in a form that a sweep does not split at its commas."""
    key, _, value = override.partition("=")
    return f"{key}={quoted(value)}" if is_bare_text(override) and "," in value else override
