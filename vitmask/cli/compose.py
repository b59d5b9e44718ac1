"""Hydra as vitmask drives it: composing a config, running a job or a sweep, and building a `_target_`."""

import difflib
import io
import os
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager, redirect_stderr, suppress
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

import hydra.utils
import hydra.version
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import run_job
from hydra.errors import (
    ConfigCompositionException,
    HydraException,
    InstantiationException,
    MissingConfigException,
)
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from vitmask.backend_names import split_stack, wrong_member
from vitmask.cli import _compat
from vitmask.cli.config_source import FileConfigSource
from vitmask.cli.earlier_runs import require_secrets, with_attention_of_weights
from vitmask.cli.output_dir import claim, redact_hydras_files, remove_if_unused
from vitmask.cli.overrides import GROUPS, CommandLine, as_typed
from vitmask.distributed.cluster import find_launcher
from vitmask.errors import ConfigError, VitmaskError
from vitmask.redaction import redacted
from vitmask.runs.commands import key_of, literal, quoted, written
from vitmask.runs.directory import RunDirectory
from vitmask.settings import backend_title
from vitmask.settings.keys import CONFIGS, KNOWN_KEYS, flatten, map_strings, unknown_key
from vitmask.sweeps.jobs import job_name
from vitmask.targets import expand_home, importable_address, locate, place_of

Task = Callable[[DictConfig], object]
_PLUGINS = {"submitit": "hydra-submitit-launcher", "optuna": "hydra-optuna-sweeper"}
_MAX_JOBS = 10_000


class HydraApp:
    """The config that a command line makes, and the run or the sweep that it stands for.

    It takes the place of `hydra.main`, which composes twice and keeps a sweep's config to itself.
    """

    def __init__(self, line: CommandLine, config_name: str = "train") -> None:
        _prepare_hydra()
        self.line, self._name = line, line.options.config_name or config_name
        search_path = _compat.create_config_search_path(_config_path(line))
        if folder := line.options.config_dir:
            search_path.prepend("command-line", f"file://{folder}", SearchPathQuery(provider="schema"))
        self._hydra = _compat.Hydra("vitmask", _compat.ConfigLoaderImpl(search_path))
        mode = RunMode.MULTIRUN if line.options.multirun or line.swept else RunMode.RUN
        with _explained(line.overrides, ValueError):
            self.config = self._hydra.compose_config(self._name, line.overrides, mode)
            if secrets := self._literal_secrets():  # a directory may be named after the overrides
                left_out = [*self.config.hydra.job.config.override_dirname.exclude_keys, *secrets]
                line.overrides.append(f"hydra.job.config.override_dirname.exclude_keys={written(left_out)}")
                self.config = self._hydra.compose_config(self._name, line.overrides, mode)
        self.is_sweep = line.options.multirun or self.config.hydra.mode == RunMode.MULTIRUN
        if line.swept and not self.is_sweep:
            typed = as_typed(str(line.swept[0].input_line))
            raise ConfigError(
                f"{typed} lists several values. Add -m to sweep over them, or write a list as [a,b]."
            )
        self._is_claimed = False

    @cached_property
    def directory(self) -> Path:
        """Where the run or the sweep goes. One that is named after the second is this command's alone."""
        section = "sweep" if self.is_sweep else "run"
        HydraConfig.instance().set_config(deepcopy(self.config))  # for ${hydra:...}
        try:
            path = Path(os.path.expanduser(str(self.value(f"hydra.{section}.dir"))))
        finally:
            HydraConfig.instance().cfg = None
        launcher, pattern = find_launcher(), str(_as_written(self.config.hydra[section])["dir"])
        self._is_claimed = (
            "${now:" in pattern and "%S" in pattern and not (launcher and launcher.address.rank)
        )
        return claim(path) if self._is_claimed else path

    @property
    def launches_here(self) -> bool:
        """Whether Hydra's own launcher is chosen, which calls each job in this process."""
        return self.config.hydra.launcher["_target_"].endswith(".BasicLauncher")

    @property
    def is_grid(self) -> bool:
        """Whether Hydra's own sweeper is chosen, which needs no job's result to choose the next."""
        return self.config.hydra.sweeper["_target_"].endswith(".BasicSweeper")

    def value(self, key: str) -> Any:
        """A resolved value of the config, with sections as dicts. None if there is no such key."""
        with _explained([]):
            found = OmegaConf.select(self.config, key, throw_on_missing=True)
            return _plain(found) if OmegaConf.is_config(found) else found

    def run(self, task: Task) -> None:
        """Call `task` with the config, between the user's Hydra callbacks."""
        self.config.hydra.mode, self.config.hydra.run.dir = RunMode.RUN, literal(str(self.directory))
        with self._leaving_nothing_if_refused(), _explained([]):
            callbacks = _compat.Callbacks(self.config)
            callbacks.on_run_start(config=self.config, config_name=self._name)
            context = HydraContext(self._hydra.config_loader, callbacks)
            ending = run_job(task, self.config, "hydra.run.dir", None, context)
            callbacks.on_run_end(config=self.config, config_name=self._name, job_return=ending)
            with redirect_stderr(io.StringIO()):  # Hydra prints a line of its own before the job's error
                _ = ending.return_value

    def sweep(self, task: Task, *more_overrides: str) -> None:
        """Have Hydra's launcher call `task` for each job. Its sweeper gets what that returns."""
        directory = quoted(literal(str(self.directory)))  # so that every round has the same time in it
        overrides = [*self.line.overrides, *more_overrides]
        with self._leaving_nothing_if_refused(), _explained(overrides):
            params = self.config.hydra.sweeper.get("params") or {}
            if self.is_grid and (jobs := self.line.count_jobs(params)) > _MAX_JOBS:  # Hydra would list them
                raise ConfigError(
                    f"This sweep has {jobs:,} jobs, and the limit is {_MAX_JOBS:,}. List fewer values."
                )
            if "submitit" in self.config.hydra.launcher["_target_"] and (keys := self._literal_secrets()):
                raise ConfigError(
                    f"{keys[0]} holds a secret, and submitit keeps each job's config in a file. Export the "
                    f"secret, and write ${{oc.env:NAME}} in its place, in single quotes."
                )
            _register_name("job_name", self._swept_keys())
            try:
                self._hydra.multirun(
                    self._name, task, [*overrides, f"hydra.sweep.dir={directory}", "hydra.mode=MULTIRUN"]
                )
            finally:
                redact_hydras_files(self.directory)

    @contextmanager
    def _leaving_nothing_if_refused(self) -> Iterator[None]:
        directory = self.directory.absolute()
        try:
            yield
        except BaseException:
            remove_if_unused(directory, is_claimed=self._is_claimed)
            raise

    def _literal_secrets(self) -> list[str]:
        """The keys in which a secret is written out, on the command line or in a file."""
        config = _as_written(self.config)
        values = flatten(config.pop("hydra")["sweeper"].get("params") or {}) | flatten(config)
        values |= {key_of(typed): typed.partition("=")[2].strip("'\"") for typed in self.line.typed}
        hidden = redacted(values)
        return [key_of(key) for key in values if repr(hidden[key]) != repr(values[key])]

    def _swept_keys(self) -> set[str]:
        listed = self.config.hydra.sweeper.get("params") or {}
        keys = {*map(key_of, listed), *(key_of(str(override.input_line)) for override in self.line.swept)}
        backends = self.line.values_of("attention") or str(listed.get("attention")).split(",")
        names = [backend_title({"fn": backend}) for backend in backends]
        return keys | ({"attention.fn"} if len(set(names)) < len(names) else set())  # one name in two files


def compose(arguments: list[str], config_name: str = "train") -> dict[str, Any]:
    """The resolved config that the arguments make, for a command that Hydra does not run."""
    line = CommandLine(arguments)
    if strays := line.flags.keys() - {"--config-dir"}:
        raise ConfigError(f"This command has no option {strays.pop()}. Add --help to see what it takes.")
    if line.swept:
        raise ConfigError(f"This command takes one value for {line.swept[0].key_or_group}. A list is [a,b].")
    app = HydraApp(line, config_name)
    require_secrets(config := {str(key): app.value(str(key)) for key in app.config if key != "hydra"})
    return config


def show(line: CommandLine, config_name: str) -> None:
    """Let Hydra answer one of its flags that run nothing, such as `--cfg job`."""
    _prepare_hydra()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # otherwise Hydra prints an error in its own way, and exits
    options = Namespace(
        **vars(line.options) | {"overrides": line.overrides, "config_path": _config_path(line)}
    )
    with _explained(line.overrides, ValueError):
        _compat.hydra_main(options, _compat.get_args_parser(), lambda config: None, None, config_name)


def job_config(config: DictConfig) -> dict[str, Any]:
    """The config that Hydra has handed to a task, resolved, and with the attention of its weights."""
    with _explained([]):
        require_secrets(values := _plain(config))
        return with_attention_of_weights(values, HydraConfig.get().overrides.task)


def job_directory() -> Path:
    """The running task's directory. It is removed if empty, so that a refused job leaves nothing."""
    path = Path((own := HydraConfig.get()).runtime.output_dir)
    sweep = Path(own.runtime.cwd, own.sweep.dir) if own.mode == RunMode.MULTIRUN and not own.job.num else None
    redact_hydras_files(sweep, None if own.output_subdir is None else path / own.output_subdir)
    path = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    RunDirectory(path).remove_if_empty()
    return path


def instantiate(config: Mapping[str, Any], key: str, **arguments: Any) -> Any:
    """Call the config's `_target_` with its other keys and `arguments`. Errors name its `key`."""

    def importable(name: str, text: str) -> str:
        if name != "_target_":
            return expand_home(text)
        locate(text, f"{key}._target_")
        return importable_address(text)

    require_secrets({key: config})
    try:
        return hydra.utils.instantiate(literal(map_strings(config, importable)), _convert_="all", **arguments)
    except InstantiationException as error:
        cause = error.__cause__ or error
        given = ", ".join(name for name in (*config, *arguments) if name != "_target_") or "nothing"
        raise ConfigError(
            f"Cannot build {key} from {config['_target_']}{place_of(cause)}: {type(cause).__name__}: "
            f"{cause}\nIt was given {given}. Fix that code, or the keys under {key}."
        ) from error


def _prepare_hydra() -> None:
    hydra.version.setbase("1.3")
    FileConfigSource.install()
    _register_name("run_name", set())
    _register_name("job_name", set())


def _register_name(resolver: str, swept: Set[str]) -> None:
    """Make `${resolver:}` a directory's name. A launcher takes the resolvers along to other machines."""

    def name(*, _root_: DictConfig) -> str:
        overrides = (_root_.hydra if "hydra" in _root_ else HydraConfig.get()).overrides.task
        config = {
            "attention": _plain(_root_.attention),
            "from_run": _root_.get("from_run"),
            "model": {"weights": _root_.model.get("weights")},
        }
        with suppress(VitmaskError):  # the job itself reports it
            config = with_attention_of_weights(config, overrides)
        return job_name(config["attention"], _root_.seed, overrides, swept)

    OmegaConf.register_new_resolver(resolver, name, replace=True)


def _config_path(line: CommandLine) -> str:
    return os.path.abspath(os.path.expanduser(line.options.config_path or CONFIGS))


def _as_written(config: Any) -> Any:
    return OmegaConf.to_container(config)


def _plain(config: Any) -> Any:
    return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)


@contextmanager
def _explained(overrides: list[str], *more_kinds: type[Exception]) -> Iterator[None]:
    """A block in which Hydra's and OmegaConf's errors become ours, with a remedy."""
    kinds: tuple[type[Exception], ...] = (HydraException, OmegaConfBaseException, *more_kinds)
    try:
        yield
    except kinds as error:
        raise ConfigError(_explain(error, overrides)) from None


def _explain(error: Exception, overrides: list[str]) -> str:
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        return _no_such_choice(error.missing_cfg_file, list(error.options or []))
    if isinstance(error, ConfigCompositionException):
        known = {*KNOWN_KEYS, *GROUPS}
        for override in overrides:
            if (key := key_of(override)) not in known and not override.startswith(("+", "~", "hydra")):
                return unknown_key(key) + ("" if "." in key else f" A group of your own is +{key}=NAME.")
    problem = str(error).partition("\n")[0].rstrip(".") or repr(error.__cause__)
    return f"{problem}. `vitmask train --help` shows how settings are written."


def _no_such_choice(config_path: str, choices: list[str]) -> str:
    group, _, choice = config_path.rpartition("/")
    if group.startswith("hydra/") and (plugin := _PLUGINS.get(choice.partition("_")[0])):
        return f"{group}={choice} needs a plugin: pip install {plugin}"
    if group == "attention" and "+" in choice and (problem := wrong_member(split_stack(choice))):
        return f"attention={choice}: {problem}"
    choices = choices or GROUPS.get(group, [])
    close = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(choice, choices, n=1))
    other = " For any timm model, set model.name." if group == "model" else ""
    offered = f"The choices are {', '.join(choices)}, or one of your own with --config-dir"
    return f"There is no {group}={choice}.{close} {offered}.{other}"
