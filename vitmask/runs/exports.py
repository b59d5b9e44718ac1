"""vitmask.json: what an exported folder records of its model, beside the weights."""

import json
from pathlib import Path
from typing import Any

from vitmask.errors import WeightsError
from vitmask.redaction import without_secrets
from vitmask.runs.directory import read_versioned

EXPORT_RECORD = "vitmask.json"
EXPORT_WEIGHTS = "vitmask.safetensors"  # of a model that no library can build, so that none finds them
# As a checkpoint has them.
ABOUT = ("design", "preprocessing", "classes", "heads", "attention", "progress", "held_out")
_FORMAT = 1


def export_record(path: Path) -> dict[str, Any] | None:
    """The record of an exported folder, or of its weights file. None for any other path."""
    is_weights = path.name in (EXPORT_WEIGHTS, "model.safetensors")
    if not (file := (path.parent if is_weights else path) / EXPORT_RECORD).is_file():
        if path.name == EXPORT_WEIGHTS or (path / EXPORT_WEIGHTS).is_file():
            raise WeightsError(f"{file} is missing, and only it says what the model is. Copy it again.")
        return None
    if (record := read_versioned(file, _FORMAT)) is None or not record.keys() >= {*ABOUT, "input"}:
        raise WeightsError(f"{file} is damaged. Copy it again, or export the run again.")
    return record


def write_export_record(folder: Path, record: dict[str, Any]) -> None:
    record = record | without_secrets({key: record[key] for key in ("design", "attention")})
    (folder / EXPORT_RECORD).write_text(json.dumps({"format": _FORMAT, **record}, indent=2) + "\n")
