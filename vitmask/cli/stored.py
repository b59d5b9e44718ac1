"""A run's stored config as a primary config for Hydra, so that overrides work on it as on train.yaml."""

import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore

from vitmask.cli.overrides import GROUPS, CommandLine
from vitmask.cli.remembered import require_built_in
from vitmask.errors import ConfigError
from vitmask.runs.commands import written
from vitmask.runs.directory import RunDirectory
from vitmask.settings.attention import addresses_in, own_code
from vitmask.settings.keys import CONFIGS, map_strings, targets_in

_NAME = "stored_run"
_OUTPUT = "\0"  # stands for the new directory while text is escaped
# Typing the first key means it, although the stored second one would override it.
_OVERRIDDEN_BY = {"trainer.max_epochs": "max_steps", "optim.warmup_epochs": "warmup_steps"}


def literal(config: Any) -> Any:
    """Escaped, so that OmegaConf does not read resolved text as an interpolation."""
    return map_strings(config, lambda _, text: re.sub(r"(\\*)\$\{", r"\1\1\\${", text))


def register_stored(
    run: RunDirectory, line: CommandLine, directory: Path | None = None, without: Iterable[str] = ()
) -> str:
    """Returns the config's name. Choosing a group anew drops what the run had in that section.

    Args:
        directory: Where a resumed run goes on. Otherwise it is a new job, and Hydra decides.
        without: Sections that the job has no use for.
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
    for group in (*GROUPS.keys() & line.keys, *without):
        config.pop(group, None)
    if directory is None:
        _require_trust(run, config, line)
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


def _require_trust(run: RunDirectory, config: dict[str, Any], line: CommandLine) -> None:
    """A run may have been downloaded, so a new job runs its code only once the user has named that code.

    Targets are spared that if the run still lies where it was trained, or if they are from our own configs.
    """
    attention = config.get("attention", {})
    if any(f"attention.{key}" not in line.keys for key in own_code(attention)):
        require_built_in(attention, str(run.path))
    if run.read().get("directory") == str(run.path.absolute()):
        return
    offered = {
        target
        for file in CONFIGS.glob("*/*.yaml")
        for target in re.findall(r"_target_: (\S+)", file.read_text())
    }
    named = {f"attention.{key}": address for key, address in addresses_in(attention).items()}
    named |= {key: value for key, value in targets_in(config).items() if str(value) not in offered}
    if unnamed := [f"{key}={written(value)}" for key, value in named.items() if key not in line.keys]:
        raise ConfigError(
            f"{run.path} was trained elsewhere, and names code to run. If you trust it, add "
            f"{shlex.join(unnamed)}"
        )
