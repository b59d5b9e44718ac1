"""Training and evaluation on Lightning. train.py is a whole run, and loop.py and module.py are one step."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vitmask.training.callbacks import Watch
    from vitmask.training.datamodule import ImageDataModule
    from vitmask.training.module import ViTClassifier

__all__ = ["ImageDataModule", "ViTClassifier", "Watch"]

_HOMES = {
    "ImageDataModule": "vitmask.training.datamodule",
    "ViTClassifier": "vitmask.training.module",
    "Watch": "vitmask.training.callbacks",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line can refuse a mistake before Lightning has loaded.
    if name not in _HOMES:
        raise AttributeError(f"module 'vitmask.training' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
