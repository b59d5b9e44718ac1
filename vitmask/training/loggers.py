"""Lightning loggers: the user's, and the one through which `self.log` reaches metrics.jsonl."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import CSVLogger, Logger, WandbLogger

from vitmask.errors import ConfigError
from vitmask.runs.logs import Row, scalars_of
from vitmask.targets import Instantiate, parameters_of


class RunLogger(Logger):
    """The logger that holds what callbacks and modules log, until it joins a row of metrics.jsonl."""

    name, version = "lightning", ""  # a ModelCheckpoint of the user's keeps its files under these

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self._directory = directory
        self._logged: Row = {}

    @property
    def save_dir(self) -> str:
        return str(self._directory)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self._logged |= {
            name: float(value) for name, value in metrics.items() if name not in ("epoch", "step")
        }

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """run.json has the config."""

    def take(self) -> Row:
        """What was logged since the last call."""
        logged, self._logged = self._logged, {}
        return logged


class UserLoggers:
    """The Lightning loggers that the config names. Each gets the rows of the run's own logs."""

    def __init__(
        self, configs: Mapping[str, dict[str, Any]], directory: Path, instantiate: Instantiate
    ) -> None:
        self.loggers: list[Logger] = []
        for key, config in configs.items():
            if "save_dir" in parameters_of(config["_target_"], f"{key}._target_"):
                config = {"save_dir": str(directory)} | config
            if not isinstance(logger := instantiate(config, key), Logger):
                raise ConfigError(
                    f"{key} is a {type(logger).__name__}. Derive it from lightning.pytorch.loggers.Logger."
                )
            self.loggers.append(logger)

    def start(self, config: dict[str, Any], earlier_rows: list[Row]) -> None:
        for logger in self.loggers:
            logger.log_hyperparams(config)
            if isinstance(logger, CSVLogger):  # it starts its file anew, so a resumed run fills it again
                for row in sorted(earlier_rows, key=lambda row: row["step"]):
                    _send(logger, row)

    def send(self, rows: Iterable[Row]) -> None:
        for row in rows:
            for logger in self.loggers:
                _send(logger, row)

    def close(self, error_type: type[BaseException] | None, *error: object) -> None:
        """As the exit of a `with` block. A rank's process ends without running W&B's own exit handler."""
        for logger in self.loggers:
            if isinstance(logger, WandbLogger):
                logger.experiment.finish(exit_code=int(error_type is not None))


def _send(logger: Logger, row: Row) -> None:
    scalars = scalars_of(row)
    logger.log_metrics(scalars, scalars.pop("step"))
