"""The overrides of a recorded command as text, which Hydra's grammar must not take apart."""

import json
import re
from typing import Any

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
    return override.partition("=")[0].lstrip("+~")


def is_bare_text(override: str) -> bool:
    """Whether it gives a path or a name, without quotes."""
    key, value = key_of(override), override.partition("=")[2]
    is_file = key == "attention.reference" and ".py:" in value  # a function's own key may hold anything
    return (
        (key in _TEXT_KEYS or is_file or key.endswith("._target_"))
        and value not in ("null", "")
        and value[0] not in "'\""
    )


def quoted(text: str) -> str:
    """Spaces, accents, commas and brackets are all syntax to Hydra. ${...} stays an interpolation."""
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
        return value if re.fullmatch(r"[A-Za-z_/][\w./:-]*", value) else quoted(value)
    return json.dumps(value)


def as_one_value(override: str) -> str:
    """The override in a form that a sweep does not split at its commas."""
    key, _, value = override.partition("=")
    return f"{key}={quoted(value)}" if is_bare_text(override) and "," in value else override
