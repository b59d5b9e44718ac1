"""What Hydra knows of a sweep, and names for its directories that stay the same when it is run again."""

import hashlib
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from vitmask.cli.remembered import with_attention_of_weights
from vitmask.cli.short_form import address_of
from vitmask.errors import VitmaskError
from vitmask.runs.commands import key_of
from vitmask.settings import backend_title
from vitmask.settings.attention import title_options
from vitmask.targets import short_name

_MAX_NAME = 120
_SWEPT = "VITMASK_SWEPT_KEYS"


@dataclass(frozen=True)
class Sweep:
    """A sweep that Hydra has started."""

    directory: Path
    launches_here: bool  # Hydra's own launcher calls each job in this process
    is_grid: bool  # Hydra's own sweeper needs no job's result to choose the next
    settings: Any  # the `sweep` section, as yet unchecked


class SweepWatcher(Callback):
    """A Hydra callback that notes where a sweep goes and what it varies. Hydra tells that in no other way."""

    latest: ClassVar[Sweep | None] = None

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        SweepWatcher.latest = Sweep(
            Path(config.hydra.sweep.dir),
            config.hydra.launcher["_target_"].endswith(".BasicLauncher"),
            config.hydra.sweeper["_target_"].endswith(".BasicSweeper"),
            OmegaConf.to_container(config.sweep, resolve=True) if "sweep" in config else {},
        )
        parsed = OverridesParser.create().parse_overrides(list(config.hydra.overrides.task))
        swept = [override.key_or_group for override in parsed if override.is_sweep_override()]
        swept += map(key_of, config.hydra.sweeper.get("params") or {})
        for override in parsed:
            if override.key_or_group == "attention" and override.is_sweep_override():
                names = [short_name(address_of(option)) for option in override.sweep_string_iterator()]
                swept += ["attention.fn"] * (len(set(names)) < len(names))  # one name in two files
        # Through the environment, so that it reaches jobs that a launcher starts elsewhere.
        os.environ[_SWEPT] = " ".join(swept)


def remove_if_no_job_ran(directory: Path) -> None:
    if [path.name for path in directory.glob("*")] == ["multirun.yaml"]:
        (directory / "multirun.yaml").unlink()
        directory.rmdir()


def run_name(*, _root_: DictConfig) -> str:
    return _safe(f"{title_of(_root_)}-seed{_root_.seed}")


def job_name(*, _root_: DictConfig) -> str:
    """The backend and the seed, then whatever else the sweep varies."""
    swept = set(os.environ.get(_SWEPT, "").split()) - {"seed", "attention"}
    parts = [override.lstrip("+") for override in _root_.hydra.overrides.task if key_of(override) in swept]
    attention = _attention_of(_root_)
    if not attention.get("label"):  # the backend's options are in its title already
        in_title = {f"attention.{key}" for key in title_options(attention)} - {
            "attention.score_mod",
            "attention.mask_mod",
        }
        # An option that is off is in no title, and runs of vitmask 0.1 have no part for it either.
        in_title |= {f"attention.{key}" for key, value in attention.items() if value in (None, False)}
        parts = [part for part in parts if key_of(part) not in in_title]
    if "attention.fn" in swept and attention.get("fn") and "attention.fn" not in map(key_of, parts):
        parts.append(f"attention.fn={attention['fn']}")
    return _safe("_".join([f"{title_of(_root_)}-seed{_root_.seed}", *parts]))


def title_of(config: DictConfig) -> str:
    """The backend's title, from the config as it stands. A mistake in it is reported later."""
    return backend_title(_attention_of(config))


def _attention_of(config: DictConfig) -> dict[str, Any]:
    plain: Any = {"attention": OmegaConf.to_container(config.attention, resolve=True)}
    plain |= {"from_run": config.get("from_run"), "model": {"weights": config.model.get("weights")}}
    overrides = config.hydra.overrides.task if "hydra" in config else HydraConfig.get().overrides.task
    with suppress(VitmaskError):
        plain = with_attention_of_weights(plain, overrides)
    return plain["attention"]


def _safe(name: str) -> str:
    """A hash keeps names apart once they have lost characters."""
    safe = re.sub(r"[^\w.+=-]+", "-", name)[:_MAX_NAME]
    return name if safe == name else f"{safe}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:6]}"
