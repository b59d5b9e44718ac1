"""A run's recipe: the settings that decide what it learns, as opposed to where and how it runs."""

from collections.abc import Mapping
from typing import Any

from vitmask.settings import Settings
from vitmask.settings.keys import flatten

_LOGISTICS = (
    "attention.label",
    "callbacks.",
    "checkpoint.",
    "data.max_unreadable",
    "data.max_pixels",
    "data.root",  # the fingerprint stands for the data
    "data.workers",
    "from_run",  # the record has the step at which it started
    "logger.",
    "model.follow_weights",
    "model.grad_checkpointing",
    "probes.",
    "sweep.",
    "trainer.",
)
_TRAINER_RECIPE = {
    f"trainer.{key}"
    for key in (
        "fast_dev_run",
        "limit_train_batches",
        "limit_val_batches",
        "max_epochs",
        "max_steps",
        "precision",
        "sync_batchnorm",
        "tf32",
    )
}


def recipe_of(config: Mapping[str, Any]) -> dict[str, Any]:
    # A key that an earlier release lacked had the value that is now its default.
    flat = flatten(Settings.parse({}).plain()) | flatten(config)
    return {
        key: value for key, value in flat.items() if key in _TRAINER_RECIPE or not key.startswith(_LOGISTICS)
    }
