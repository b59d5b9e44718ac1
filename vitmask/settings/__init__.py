"""The config as typed, checked values. configs/base.yaml has each key's default and meaning."""

from vitmask.settings.attention import AttentionSettings, backend_title
from vitmask.settings.sections import (
    AugmentSettings,
    CheckpointSettings,
    Colour,
    DataSettings,
    LoggerSettings,
    ModelSettings,
    OptimSettings,
    Settings,
    SweepSettings,
)
from vitmask.settings.trainer import TrainerSettings

__all__ = [
    "AttentionSettings",
    "AugmentSettings",
    "CheckpointSettings",
    "Colour",
    "DataSettings",
    "LoggerSettings",
    "ModelSettings",
    "OptimSettings",
    "Settings",
    "SweepSettings",
    "TrainerSettings",
    "backend_title",
]
