"""Run Hydra, and turn its configs and its errors into ours."""

import difflib
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, RangeSweep
from hydra.errors import ConfigCompositionException, HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from vitmask.cli._compat import replace_config_source
from vitmask.cli.config_files import FileConfigSource
from vitmask.cli.overrides import GROUPS, CommandLine, as_typed
from vitmask.cli.remembered import with_attention_of_weights
from vitmask.cli.short_form import address_of
from vitmask.cli.stored import register_stored
from vitmask.cli.sweep import job_name, run_name
from vitmask.errors import ConfigError
from vitmask.runs.commands import key_of, quoted
from vitmask.runs.directory import RunDirectory
from vitmask.settings import Settings
from vitmask.settings.keys import CONFIGS, KNOWN_KEYS, unknown_key

_PLUGINS = {"submitit": "hydra-submitit-launcher", "optuna": "hydra-optuna-sweeper"}
_MAX_JOBS = 10_000


def run_hydra(task: Callable[[DictConfig], object], line: CommandLine) -> None:
    """Calls `task` once, or through a launcher for each job of a sweep. A sweeper gets what it returns."""
    register_resolvers()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # otherwise Hydra prints an error in its own way, and exits
    raised: list[Exception] = []

    def job(config: DictConfig) -> object:
        try:
            return task(config)
        except Exception as error:
            if HydraConfig.get().mode == RunMode.MULTIRUN:
                raise  # a launcher carries it back, perhaps from another machine
            raised.append(error)  # past Hydra, which would put a line of its own before it
            return None

    name, overrides = _primary_config(line), line.for_hydra()
    with (
        _translated_errors(overrides, line.is_sweep),
        _replaced(["vitmask", *overrides, *line.written_flags()]),
    ):
        if line.is_sweep and "hydra/sweeper" not in line.keys:  # others sample from a range
            _require_few_jobs(overrides)
        hydra.main(str(CONFIGS), name, version_base="1.3")(job)()
    if raised:
        raise raised[0]


def compose(arguments: list[str], name: str = "train") -> dict[str, Any]:
    """The config that the arguments make, without running anything."""
    register_resolvers()
    line = CommandLine.parse(arguments)
    overrides = line.for_hydra()
    if strays := line.flags.keys() - {"--config-dir"}:
        raise ConfigError(f"This command has no option {strays.pop()}. Add --help to see what it takes.")
    if folder := line.flags.get("--config-dir"):
        overrides.append(f"hydra.searchpath=[{quoted(f'file://{folder}')}]")
    with _translated_errors(overrides), hydra.initialize_config_dir(str(CONFIGS), version_base="1.3"):
        return plain(hydra.compose(name, overrides))


def _require_few_jobs(overrides: list[str]) -> None:
    """Hydra lists every combination before it starts the first."""
    jobs = 1.0
    for override in OverridesParser.create().parse_overrides(overrides):
        values: Any = override.value()
        if isinstance(values, RangeSweep) and values.step:
            jobs *= math.ceil(((values.stop or 0) - (values.start or 0)) / values.step)
        elif isinstance(values, ChoiceSweep):
            jobs *= len(values.list)
    if jobs > _MAX_JOBS:
        raise ConfigError(
            f"This sweep has {jobs:,.0f} jobs, and the limit is {_MAX_JOBS:,}. List fewer values."
        )


def _primary_config(line: CommandLine) -> str:
    if (parent := line.value_of("from_run")) is None:
        return "train"
    if conflicts := line.keys & {"model", "model.name", "model.weights"} | line.flags.keys() & {
        "--config-name"
    }:
        raise ConfigError(
            f"from_run takes its config, model and weights from that run, so {conflicts.pop()} would be "
            "ignored. Leave it out, or start a new run with model.weights in place of from_run."
        )
    return register_stored(RunDirectory.with_checkpoint(Path(parent.strip("'\"")).expanduser())[0], line)


def plain(config: DictConfig) -> Any:
    return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)


def settings_of(config: DictConfig) -> Settings:
    with _translated_errors([]):
        return Settings.parse(with_attention_of_weights(plain(config), HydraConfig.get().overrides.task))


def output_dir() -> Path:
    """Hydra has made it already. A job that never starts should leave nothing, so it is removed if empty."""
    path = Path(HydraConfig.get().runtime.output_dir)
    path = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    RunDirectory(path).remove_if_empty()
    return path


def register_resolvers() -> None:
    """Prepare Hydra for our configs."""
    replace_config_source(FileConfigSource)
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
def _translated_errors(overrides: list[str], sweeping: bool = False) -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise ConfigError(_explain(error, overrides, sweeping)) from None


def _explain(error: Exception, overrides: list[str], sweeping: bool) -> str:
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        return _no_such_option(error.missing_cfg_file, list(error.options or []))
    if override := getattr(error, "override", None):
        return f"Cannot read {override.lstrip('+')}. Quote a value with unusual characters: key=\"'a b'\"."
    if isinstance(error, ConfigCompositionException):
        known = {*KNOWN_KEYS, *GROUPS}
        for override in overrides:
            if (key := key_of(override)) not in known and not override.startswith(("+", "~", "hydra")):
                return unknown_key(key) + ("" if "." in key else f" A group of your own is +{key}=NAME.")
        for override in OverridesParser.create().parse_overrides(overrides):
            if override.is_sweep_override() and not sweeping:
                typed = as_typed(str(override.input_line))
                return f"{typed} lists several values. Add -m to sweep over them, or write a list as [a,b]."
    return f"{str(error).splitlines()[0].rstrip('.')}. `vitmask train --help` shows how settings are written."


def _no_such_option(path: str, options: list[str]) -> str:
    group, _, option = path.rpartition("/")
    if group.startswith("hydra/") and (plugin := _PLUGINS.get(option.partition("_")[0])):
        return f"{group}={option} needs a plugin: pip install {plugin}"
    options = [name for name in options or GROUPS.get(group, []) if address_of(name) == name]
    close = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(option, options, n=1))
    other = " For any timm model, set model.name." if group == "model" else ""
    choices = f"The choices are {', '.join(options)}, or one of your own with --config-dir"
    return f"There is no {group}={option}.{close} {choices}.{other}"
