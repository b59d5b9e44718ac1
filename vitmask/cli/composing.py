"""Run Hydra, and turn its configs and its errors into ours."""

import difflib
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from vitmask.cli.overrides import CONFIGS, GROUPS, for_hydra, split_flags
from vitmask.cli.sweep import job_name, run_name
from vitmask.errors import ConfigError
from vitmask.runs.directory import RunDirectory
from vitmask.settings import Settings, unknown_key


def is_sweep(arguments: list[str]) -> bool:
    return bool({"-m", "--multirun", "hydra.mode=MULTIRUN"} & set(arguments))


def run_hydra(task: Callable[[DictConfig], None], arguments: list[str]) -> None:
    """Calls `task` once, or through a launcher for each job of a sweep."""
    flags, overrides = split_flags(arguments)
    argv = ["vitmask", *for_hydra(overrides, sweeping=is_sweep(arguments)), *flags]
    register_resolvers()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # otherwise Hydra prints an error in its own way, and exits
    raised: list[Exception] = []

    def job(config: DictConfig) -> None:
        try:
            task(config)
        except Exception as error:
            if HydraConfig.get().mode == RunMode.MULTIRUN:
                raise  # a launcher carries it back, perhaps from another machine
            raised.append(error)  # past Hydra, which would put a line of its own before it

    with translated_errors(), _replaced(argv):
        hydra.main(str(CONFIGS), "train", version_base="1.3")(job)()
    if raised:
        raise raised[0]


def compose(overrides: list[str]) -> dict[str, Any]:
    register_resolvers()
    with translated_errors(), hydra.initialize_config_dir(str(CONFIGS), version_base="1.3"):
        return plain(hydra.compose("train", for_hydra(overrides, sweeping=False)))


def plain(config: DictConfig) -> Any:
    return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)


def settings_of(config: DictConfig) -> Settings:
    with translated_errors():
        return Settings.parse(plain(config))


def output_dir() -> Path:
    """Hydra has made it already. A job that never starts should leave nothing, so it is removed if empty."""
    path = Path(HydraConfig.get().runtime.output_dir)
    path = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    RunDirectory(path).remove_if_empty()
    return path


def register_resolvers() -> None:
    OmegaConf.register_new_resolver("run_name", run_name, replace=True)
    OmegaConf.register_new_resolver("job_name", job_name, replace=True)


@contextmanager
def _replaced(argv: list[str]) -> Iterator[None]:
    original, sys.argv = sys.argv, argv
    try:
        yield
    finally:
        sys.argv = original


@contextmanager
def translated_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise ConfigError(_explain(error)) from None


def _explain(error: Exception) -> str:
    text = str(error)
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, option = error.missing_cfg_file.rpartition("/")
        if option.startswith("submitit"):
            return f"{group}={option} needs the `slurm` extra: pip install hydra-submitit-launcher"
        options = list(error.options or GROUPS.get(group, []))
        close = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(option, options, n=1))
        other = " For any timm model, set model.name." if group == "model" else ""
        return f"There is no {group}={option}.{close} The choices are {', '.join(options)}.{other}"
    if match := re.match(r"Could not override '([^']+)'", text):
        return unknown_key(match[1])
    if match := re.match(r"Ambiguous value for argument '\+*(.+)'", text):
        return f"{match[1]} lists several values. Add -m to sweep over them, or write a list as [a,b]."
    if override := getattr(error, "override", None):
        return f"Cannot read {override.lstrip('+')}. Quote a value with unusual characters: key=\"'a b'\"."
    return f"{text.splitlines()[0].rstrip('.')}. `vitmask train --help` shows how settings are written."
