"""`RunLogger`: the link between a run's own logs and Lightning's loggers, in both directions."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import CSVLogger, Logger, WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from vitmask.errors import ConfigError
from vitmask.redaction import redacted
from vitmask.runs.logs import Row, scalars_of
from vitmask.runs.wandb_access import hide_from_trackers
from vitmask.targets import Instantiate, parameters_of
from vitmask.terminal import warn

# Readers of metrics.jsonl tell a step's row and a validation's by these, so nothing else may log them.
_OUR_KEYS = {"train/loss", "val/loss", "val/top1"}


class RunLogger(Logger):
    """Holds what callbacks log until it joins a row of metrics.jsonl, and sends our rows to their loggers.

    Attributes:
        others: The Lightning loggers that the config names.
    """

    name, version = "lightning", ""  # a ModelCheckpoint of the user's keeps its files under these

    def __init__(self, directory: Path, configs: Mapping[str, Any], instantiate: Instantiate) -> None:
        super().__init__()
        self.directory, self.others = directory, list[Logger]()
        self._held: Row = {}
        self._logged_keys: set[str] = set()
        for key, config in configs.items():
            hide_from_trackers()
            if "save_dir" in parameters_of(config["_target_"], f"{key}._target_"):
                config = {"save_dir": str(directory)} | config
            if not isinstance(logger := instantiate(config, key), Logger):
                raise ConfigError(
                    f"{key} is a {type(logger).__name__}. Derive it from lightning.pytorch.loggers.Logger."
                )
            self.others.append(logger)

    @property
    def save_dir(self) -> str:
        return str(self.directory)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Does nothing, since run.json has the config."""

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        for key in _OUR_KEYS & metrics.keys() - self._logged_keys:
            rank_zero_only(warn)(f"metrics.jsonl keeps vitmask's own {key}. Log yours under another name.")
        self._logged_keys |= metrics.keys()
        self._held |= {
            key: float(metrics[key]) for key in metrics if key not in {"epoch", "step", *_OUR_KEYS}
        }

    def take(self) -> Row:
        """What was logged since the last call."""
        held, self._held = self._held, {}
        return held

    def start_others(self, config: dict[str, Any], earlier_rows: list[Row]) -> None:
        for logger in self.others:
            logger.log_hyperparams(redacted(config))
            if isinstance(logger, CSVLogger):  # it starts its file anew, so a resumed run fills it again
                self._send(logger, sorted(earlier_rows, key=lambda row: row["step"]))

    def send_to_others(self, rows: list[Row]) -> None:
        for logger in self.others:
            self._send(logger, rows)

    def close_others(self, error_type: type[BaseException] | None, *error: object) -> None:
        """The exit of a `with` block. A rank's process ends without running W&B's own exit handler."""
        for logger in self.others:
            if isinstance(logger, WandbLogger):
                logger.experiment.finish(exit_code=int(error_type is not None))

    def _send(self, logger: Logger, rows: Iterable[Row]) -> None:
        given = self._logged_keys - _OUR_KEYS | {"step"}  # Lightning has given these to every logger
        for row in rows:
            if scalars := {key: value for key, value in scalars_of(row).items() if key not in given}:
                logger.log_metrics(scalars, row["step"])
