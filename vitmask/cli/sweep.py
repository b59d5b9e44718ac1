"""Names for a sweep's directories, which stay the same when it is run again."""

import hashlib
import os
import re
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from vitmask.runs.commands import key_of
from vitmask.settings import backend_title

_MAX_NAME = 120
_SWEPT = "VITMASK_SWEPT_KEYS"


class SweepWatcher(Callback):
    """A Hydra callback that notes where a sweep goes and what it varies. Hydra tells that in no other way."""

    directories: ClassVar[list[Path]] = []

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        self.directories.append(Path(config.hydra.sweep.dir))
        parsed = OverridesParser.create().parse_overrides(list(config.hydra.overrides.task))
        swept = [override.key_or_group for override in parsed if override.is_sweep_override()]
        swept += map(key_of, config.hydra.sweeper.get("params") or {})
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
    if not _root_.attention.get("label"):  # the backend's options are in its title already
        parts = [
            part for part in parts if not part.startswith("attention.") or key_of(part) == "attention.fn"
        ]
    return _safe("_".join([f"{title_of(_root_)}-seed{_root_.seed}", *parts]))


def title_of(config: DictConfig) -> str:
    """The backend's title, from the config as it stands. A mistake in it is reported later."""
    attention: Any = OmegaConf.to_container(config.attention, resolve=True)
    return backend_title(attention)


def _safe(name: str) -> str:
    """A hash keeps names apart once they have lost characters."""
    safe = re.sub(r"[^\w.+=-]+", "-", name)[:_MAX_NAME]
    return name if safe == name else f"{safe}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:6]}"
