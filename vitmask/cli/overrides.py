"""Let people type overrides as they would to any other program, and hand Hydra what its grammar needs."""

import re
from pathlib import Path

from vitmask.errors import ConfigError

CONFIGS = next(
    folder  # inside the package in a wheel, and beside it in a checkout
    for folder in (Path(__file__).resolve().parents[up] / "configs" for up in (1, 2))
    if (folder / "train.yaml").exists()
)
GROUPS = {
    folder.name: sorted(option.stem for option in folder.glob("*.yaml"))
    for folder in sorted(CONFIGS.iterdir())
    if any(folder.glob("*.yaml"))
}
_TEXT_KEYS = {
    "data.root",
    "model.weights",
    "attention.fn",
    "attention.label",
    "hydra.run.dir",
    "hydra.sweep.dir",
}
_TEXT_KEYS |= {"logger.project", "logger.entity", "logger.group"}
_OPEN_SECTIONS = ("attention.", "model.", "optim.", "input.", "logger.")  # their keys vary with the option
_FLAGS_WITH_VALUES = {
    "--cfg",
    "-c",
    "--package",
    "-p",
    "--config-dir",
    "-cd",
    "--config-name",
    "-cn",
    "--info",
    "-i",
}


def split_flags(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Hydra's flags, and the overrides. Its own parser wants them apart."""
    flags: list[str] = []
    overrides: list[str] = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        if argument.startswith("-") or (previous in _FLAGS_WITH_VALUES and "=" not in argument):
            flags.append(argument)
        elif "=" in argument or argument.startswith("~"):
            overrides.append(argument)
        else:
            raise ConfigError(
                f"Cannot read '{argument}'. A setting is KEY=VALUE with no spaces, such as seed=1."
            )
    return flags, overrides


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def for_hydra(overrides: list[str], *, sweeping: bool) -> list[str]:
    keys = set(map(key_of, overrides))
    implied = []
    if "model.weights" in keys and not keys & {"model", "model.name", "model.follow_weights"}:
        implied.append("model.follow_weights=true")
    return [_rewritten(override, sweeping) for override in (*overrides, *implied)]


def as_typed(override: str) -> str:
    """Without the signs and the needless quotes that `for_hydra` adds."""
    key, value = key_of(override), override.partition("=")[2]
    if key in _TEXT_KEYS and value != "'null'" and re.fullmatch(r"'[\w./:-]+'", value):
        return f"{key}={value[1:-1]}"
    return override.lstrip("+")


def _rewritten(override: str, sweeping: bool) -> str:
    if override.startswith("~"):
        return override
    key, value = key_of(override), override.partition("=")[2]
    if key in GROUPS:
        return f"{key}={value}"
    if key in _TEXT_KEYS and value not in ("null", "") and value[0] not in "'\"":
        lists_choices = sweeping and not key.startswith("hydra.") and not Path(value).exists()
        value = ",".join(map(_quoted, value.split(",") if lists_choices else [value]))
    return f"{'++' if override.startswith('+') or key.startswith(_OPEN_SECTIONS) else ''}{key}={value}"


def _quoted(text: str) -> str:
    """Spaces, accents, commas and brackets are all syntax to Hydra. ${...} stays an interpolation."""
    if text == "null":
        return text
    escaped = re.sub(r"(\\*)('|$)", lambda match: match[1] * 2 + ("\\'" if match[2] else ""), text)
    return f"'{escaped}'"
