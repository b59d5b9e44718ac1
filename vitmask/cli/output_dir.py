"""The directory that Hydra gives a run or a sweep: claiming it, and what Hydra writes there by itself."""

import itertools
from contextlib import suppress
from pathlib import Path

import yaml

from vitmask.redaction import redacted

_CLAIM, _SWEEP_CONFIG = ".lock", "multirun.yaml"


def claim(directory: Path) -> Path:
    """The first of DIR, DIR_2 and so on that no other command has, as one that started in the same second."""
    for number in itertools.count(1):
        path = directory.with_name(f"{directory.name}_{number}") if number > 1 else directory
        path.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError, FileNotFoundError):
            if not any(path.iterdir()):
                (path / _CLAIM).touch(exist_ok=False)
                break
    return path


def remove_if_unused(directory: Path, *, is_claimed: bool) -> None:
    """Leave nothing of a command that was refused."""
    ours = {directory / _SWEEP_CONFIG, *([directory / _CLAIM] if is_claimed else [])}
    with suppress(OSError):
        if set(directory.iterdir()) <= ours:
            for file in ours:
                file.unlink(missing_ok=True)
            directory.rmdir()


def redact_hydras_files(sweep: Path | None, job: Path | None = None) -> None:
    """Hide the secrets in multirun.yaml, and in the folder that `hydra.output_subdir` names."""
    for file in (*(sweep.glob(_SWEEP_CONFIG) if sweep else ()), *(job.glob("*.yaml") if job else ())):
        with suppress(yaml.YAMLError):  # another rank is writing it, and redacts it next
            if (hidden := redacted(content := yaml.safe_load(file.read_bytes()))) != content:
                file.write_text(yaml.safe_dump(hidden, sort_keys=False))
