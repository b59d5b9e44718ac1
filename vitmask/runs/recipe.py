"""Which settings decide what a run learns, as opposed to where and how it runs."""

from collections.abc import Mapping
from typing import Any

from vitmask.settings import Settings

_LOGISTICS = (
    "attention.label",
    "checkpoint.",
    "data.max_unreadable",
    "data.max_pixels",
    "data.root",  # the fingerprint stands for the data
    "data.workers",
    "logger.",
    "model.follow_weights",
    "model.grad_checkpointing",
    "probes.",
    "trainer.accelerator",
    "trainer.accumulate_grad_batches",
    "trainer.compile",
    "trainer.devices",
    "trainer.log_every_n_steps",
    "trainer.num_nodes",
    "trainer.val_check_interval",
)


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def recipe_of(config: Mapping[str, Any]) -> dict[str, Any]:
    # A key that an earlier release lacked had the value that is now its default.
    flat = flatten(Settings().plain()) | flatten(config)
    return {key: value for key, value in flat.items() if not key.startswith(_LOGISTICS)}


def differing_keys(*flat_configs: Mapping[str, Any]) -> list[str]:
    keys = sorted({key for config in flat_configs for key in config})
    return [
        key for key in keys if any(config.get(key) != flat_configs[0].get(key) for config in flat_configs)
    ]
