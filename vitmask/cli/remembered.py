"""Weights remember their attention: follow a built-in one, and ask before running the user's own."""

import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from vitmask.errors import WeightsError
from vitmask.runs.commands import key_of, written
from vitmask.runs.directory import RunDirectory
from vitmask.settings import backend_title
from vitmask.settings.attention import own_code

_CHOICES = {"attention", "attention.name", "attention.fn", "attention.kernel"}  # the last is sdpa's own
_NOT_FOLLOWED = ("label", "reference", "kernel")  # a name, code, and a pin for another machine


def with_attention_of_weights(config: dict[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    """The config with the backend that `model.weights` was trained with, unless the user has chosen one."""
    attention, weights = config.get("attention", {}), config.get("model", {}).get("weights")
    is_chosen = attention.get("name") != "sdpa" or _CHOICES & set(map(key_of, overrides))
    if is_chosen or config.get("from_run") or not weights:
        return config
    if (stored := _attention_of(Path(str(weights)).expanduser())) is None:
        return config
    require_built_in(stored, str(weights))
    followed = {key: value for key, value in stored.items() if key not in _NOT_FOLLOWED}
    followed["name"] = "sdpa" if stored["name"] == "control" else stored["name"]
    typed = {key: value for key, value in attention.items() if value is not None and key != "name"}
    return config | {"attention": attention | followed | typed}


def require_built_in(attention: Mapping[str, Any], source: str) -> None:
    """Raises, with the overrides that choose it, if the backend runs code of the user's."""
    if not own_code(attention):
        return
    options = {
        key: value for key, value in attention.items() if key not in ("name", "fn") and value is not None
    }
    overrides = [f"attention={attention.get('fn') or attention['name']}"]
    overrides += [f"attention.{key}={written(value)}" for key, value in options.items()]
    raise WeightsError(
        f"{source} was trained with {backend_title(attention)}, and vitmask never runs code that a "
        "checkpoint names. To use another backend, choose it with attention=NAME. If you trust that code, "
        f"add {shlex.join(overrides)}"
    )


def _attention_of(path: Path) -> dict[str, Any] | None:
    """From the run's record if that is at hand, since checkpoints of vitmask 0.1 do not say."""
    is_in_run = path.is_file() and path.absolute().parent.name == "checkpoints"
    run = RunDirectory(path.absolute().parents[1] if is_in_run else path)
    if run.record_file.exists() and (record := run.read()).get("kind") != "eval":
        return record["config"]["attention"]
    file = path if path.is_file() else run.checkpoint
    if not file.is_file() or file.suffix == ".safetensors":
        return None
    from vitmask.models.weights import read_tensors

    return read_tensors(file).get("vitmask", {}).get("attention")
