"""`vitmask train`"""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from vitmask.cli.compose import output_dir, run_hydra, settings_of
from vitmask.cli.overrides import GROUPS, CommandLine, as_typed
from vitmask.cli.sweep import SweepWatcher, remove_if_no_job_ran, title_of
from vitmask.errors import ConfigError, RunError, VitmaskError
from vitmask.failures import Failure
from vitmask.runs.directory import RunDirectory
from vitmask.terminal import report, say

_CHOICES = "\n".join(f"  {group + '=':<12}{', '.join(options)}" for group, options in GROUPS.items())
HELP = f"""\
usage: vitmask train [-m] [KEY=VALUE ...]

Train a ViT. With -m, sweep over comma-separated values and then compare the backends.

  vitmask train attention=reference
  vitmask train attention=my_file.py:my_attention
  vitmask train data=imagenet data.root=PATH experiment=vit_s16 trainer.devices=8
  vitmask train -m attention=sdpa,masked_safe,control seed=0,1,2
  vitmask train logger=[wandb,tensorboard] callbacks.mine._target_=my_file.py:MyCallback
  vitmask train from_run=outputs/RUN trainer.max_epochs=12

choices:
{_CHOICES}

common keys:
  seed  data.root  data.batch_size  model.name  model.weights  optim.lr  hydra.run.dir
  trainer.devices  trainer.precision  trainer.max_steps  trainer.fast_dev_run
  model._target_  data._target_  checkpoint.every_n_steps

--config-dir DIR adds your own choices, such as DIR/experiment/mine.yaml.
--cfg job prints every key with its value, and --hydra-help lists Hydra's own flags.
The same command with the same hydra.run.dir or hydra.sweep.dir goes on from where it stopped."""


class JobFailed(VitmaskError):
    """Its cause has been shown. Hydra runs a sweep's other jobs, and then raises it again."""


def run(arguments: list[str]) -> int:
    if {"-h", "--help"} & set(arguments):
        say(HELP)
        return 0
    line = CommandLine.parse(arguments)
    if "TORCHELASTIC_RUN_ID" in os.environ and line.is_sweep:
        raise ConfigError(
            "torchrun starts the ranks of one job, and a sweep needs fresh ones for each. Leave out torchrun "
            "and set trainer.devices, or start each job on its own and then run `vitmask compare`."
        )
    SweepWatcher.directories.clear()
    failure = None
    try:
        run_hydra(partial(_job, line), line)
    except Exception as error:
        if not SweepWatcher.directories or isinstance(error, ConfigError):
            for directory in SweepWatcher.directories:
                remove_if_no_job_ran(directory)
            raise
        failure = error
    for directory in SweepWatcher.directories:
        from vitmask.cli.commands.compare import after_sweep

        after_sweep(directory)
        if (best := directory / "optimization_results.yaml").exists():  # from Hydra's Optuna sweeper
            say(f"\nThe sweeper's result, from {best}:\n{best.read_text().rstrip()}")
    if failure is not None:
        raise VitmaskError(f"Not every job of the sweep finished. The first to fail: {failure}")
    return 0


def _job(line: CommandLine, config: DictConfig) -> float | None:
    """Returns the final top-1, for a sweeper to optimise."""
    hydra, path = HydraConfig.get(), output_dir()
    if hydra.mode != RunMode.MULTIRUN:
        settings = settings_of(config)
        from vitmask.cli.launch import launch

        launch("train", settings, path, ["vitmask", "train", *line.overrides, *line.written_flags()])
        return _top1(path)

    overrides = [*map(as_typed, hydra.overrides.task), *line.config_sources()]
    say(f"\nJob {hydra.job.num + 1}: {path.name}", "bold")
    try:
        settings = settings_of(config)
        from vitmask.cli.launch import launch

        if not settings.logger.group and (settings.logger.mirrors_to_wandb or not settings.logger.target):
            logger = settings.logger.model_copy(update={"group": path.absolute().parent.name})
            settings = settings.model_copy(update={"logger": logger})
        launch("train", settings, path, ["vitmask", "train", *overrides], isolate=True)
    except Exception as error:
        failure = Failure.of(error)
        report(failure.message, failure.traceback)
        _record_unstarted(RunDirectory(path), config, failure)
        raise JobFailed(f"{path}. {failure.message.splitlines()[0]}") from None
    return _top1(path)


def _top1(path: Path) -> float | None:
    """None without a validation, and on the other ranks of a launcher, which may not see the directory."""
    run = RunDirectory(path)
    return run.read().get("result", {}).get("val/top1") if run.record_file.exists() else None


def _record_unstarted(run: RunDirectory, config: DictConfig, failure: Failure) -> None:
    """So that the comparison lists a job that failed before it had a run.json."""
    with suppress(RunError, OSError), run.locked():
        if not run.record_file.exists() and not run.metrics.path.exists():
            record = {
                "status": "failed",
                "kind": "train",
                "backend": title_of(config),
                "error": failure.message,
            }
            run.write(record | {"config": OmegaConf.to_container(config)})
