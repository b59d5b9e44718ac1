"""`vitmask resume`"""

import sys
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser

from vitmask.cli.composing import translated_errors
from vitmask.cli.overrides import GROUPS, for_hydra, key_of, split_flags
from vitmask.errors import ConfigError, RunError
from vitmask.runs.directory import RunDirectory
from vitmask.settings import Settings


def run(run_dir: Path, overrides: list[str]) -> int:
    if (run_dir / "multirun.yaml").exists():
        raise RunError(f"{run_dir} is a sweep. Run its command again with hydra.sweep.dir={run_dir}.")
    record = RunDirectory(run_dir).read()
    if record.get("kind") == "eval":
        raise RunError(
            f"{run_dir} holds an evaluation, which has nothing to resume. Run `vitmask eval` again."
        )
    from vitmask.cli.launching import launch
    from vitmask.training.hardware import find_launcher

    config = record["config"]
    if find_launcher():  # it decides the ranks, whatever they were before
        config["trainer"] |= {"devices": None, "num_nodes": None}
    elif config["trainer"]["num_nodes"] and "trainer.devices" in map(key_of, overrides):
        config["trainer"]["num_nodes"] = None
    with translated_errors():
        parsed = OverridesParser.create().parse_overrides(
            for_hydra(split_flags(overrides)[1], sweeping=False)
        )
    for override in parsed:
        section, _, key = override.key_or_group.partition(".")
        if section in GROUPS and not key and section != "logger":
            raise ConfigError(f"Another {section} makes it another run. Start that with `vitmask train`.")
        if override.is_sweep_override() or override.is_delete():
            raise ConfigError(f"Give {override.key_or_group} one value.")
        if section == "logger" or (key and isinstance(config.get(section), dict)):
            config[section][key or "name"] = override.value()
        else:
            config[override.key_or_group] = override.value()
    sys.path.append(record.get("cwd", ""))  # where attention.fn=module.name was found
    launch("train", Settings.parse(config), run_dir, record.get("command", []))
    return 0
