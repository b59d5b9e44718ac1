"""`vitmask resume`"""

import sys
from pathlib import Path

from vitmask.cli.compose import compose
from vitmask.cli.overrides import GROUPS, CommandLine
from vitmask.cli.stored import register_stored
from vitmask.errors import ConfigError, RunError
from vitmask.runs.directory import RunDirectory
from vitmask.settings import Settings


def run(run_dir: Path, overrides: list[str], config_dir: str | None) -> int:
    if (run_dir / "multirun.yaml").exists():
        raise RunError(f"{run_dir} is a sweep. Run its command again with hydra.sweep.dir={run_dir}.")
    record = (directory := RunDirectory(run_dir)).read()
    directory.refuse_if_watched("Resume it with that loop's own script.")
    if record.get("kind") == "eval":
        raise RunError(
            f"{run_dir} holds an evaluation, which has nothing to resume. Run `vitmask eval` again."
        )
    arguments = [*overrides, *([f"--config-dir={config_dir}"] if config_dir else [])]
    line = CommandLine.parse(arguments)
    for group in line.keys & GROUPS.keys() - {"logger", "callbacks"}:
        raise ConfigError(
            f"Another {group} makes it another run. Start that with `vitmask train from_run={run_dir}`."
        )
    settings = Settings.parse(compose(arguments, register_stored(directory, line, run_dir)))

    from vitmask.cli.launch import launch

    sys.path.append(record.get("cwd", ""))  # where a target such as module.name was found
    launch("train", settings, run_dir, record.get("command", []))
    return 0
