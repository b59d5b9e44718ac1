"""A run's stored config as a primary config for Hydra, so that overrides work on it as on train.yaml."""

import re
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore

from vitmask.cli.overrides import GROUPS, CommandLine
from vitmask.runs.directory import RunDirectory
from vitmask.settings.keys import CONFIGS, map_strings

_NAME = "stored_run"
_OUTPUT = "\0"  # stands for the new directory while text is escaped
# Typing the first key means it, although the stored second one would override it.
_OVERRIDDEN_BY = {"trainer.max_epochs": "max_steps", "optim.warmup_epochs": "warmup_steps"}


def literal(config: Any) -> Any:
    """Escaped, so that OmegaConf does not read resolved text as an interpolation."""
    return map_strings(config, lambda _, text: re.sub(r"(\\*)\$\{", r"\1\1\\${", text))


def register_stored(run: RunDirectory, line: CommandLine, directory: Path | None = None) -> str:
    """Returns the config's name. Choosing a group anew drops what the run had in that section.

    Args:
        directory: Where the run will write; by default, wherever Hydra decides.
    """
    from vitmask.training.cluster import find_launcher

    config = literal(run.config_for(directory.absolute() if directory else _OUTPUT))
    config = map_strings(config, lambda _, text: text.replace(_OUTPUT, "${hydra:runtime.output_dir}"))
    trainer, logger = config["trainer"], config["logger"]
    if find_launcher():  # it decides the ranks, whatever they were before
        trainer |= {"devices": None, "num_nodes": None}
    elif "trainer.devices" in line.keys:
        trainer["num_nodes"] = None
    for typed in _OVERRIDDEN_BY.keys() & line.keys:
        config[typed.partition(".")[0]][_OVERRIDDEN_BY[typed]] = None
    if directory is None and logger["group"] == run.path.absolute().parent.name:  # the old sweep's
        logger["group"] = None
    for group in GROUPS.keys() & line.keys:
        config.pop(group, None)
    if "logger" not in config or "logger._target_" in line.keys:
        config["logger"] = {
            key: logger[key] for key in ("project", "entity", "group") if "logger" in line.keys
        }

    usual = yaml.safe_load((CONFIGS / "train.yaml").read_bytes())["defaults"]
    groups = [
        {group: None} for entry in usual if isinstance(entry, dict) for group in entry if group in GROUPS
    ]
    of_hydra = [entry for entry in usual if isinstance(entry, dict) and not entry.keys() & GROUPS]
    store = ConfigStore.instance()
    store.store(f"{_NAME}_config", config)
    # The model comes last, because a data set or an experiment would choose another.
    model = {key: config["model"][key] for key in ("name", "weights")}
    defaults = ["base", "run_directories", f"{_NAME}_config", *groups, "_self_", *of_hydra]
    store.store(_NAME, {"defaults": defaults, "model": model})
    return _NAME
