"""A job: one training run or evaluation, as the command line hands it to every rank."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vitmask.settings import Settings
from vitmask.targets import Instantiate


@dataclass(frozen=True)
class Job:
    kind: Literal["train", "eval"]
    settings: Settings
    path: Path  # the run directory
    command: list[str]  # as the user would type it again
    instantiate: Instantiate
