"""`vitmask train`"""

from functools import partial

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from vitmask.cli.compose import output_dir, run_hydra, settings_of
from vitmask.cli.importing import import_for_good
from vitmask.cli.overrides import GROUPS, CommandLine
from vitmask.cli.sweep import SweepWatcher, remove_if_no_job_ran
from vitmask.cli.sweep_jobs import SWEEP_KEYS, SweepJobs, top1_of
from vitmask.distributed.launchers import refuse_sweep_under_launcher
from vitmask.errors import ConfigError, VitmaskError
from vitmask.terminal import say

_CHOICES = "\n".join(f"  {group + '=':<12}{', '.join(options)}" for group, options in GROUPS.items())
HELP = f"""\
usage: vitmask train [-m] [KEY=VALUE ...]

Train a ViT. With -m, sweep over comma-separated values and then compare the backends.

  vitmask train attention=reference
  vitmask train attention=my_file.py:my_attention
  vitmask train data=imagenet data.root=PATH experiment=vit_s16 trainer.devices=8
  vitmask train -m attention=sdpa,masked_safe seed=0,1,2 sweep.parallel=auto
  vitmask train -m attention=sdpa,gated seed=0,1,2 sweep.max_seeds=24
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


def run(arguments: list[str]) -> int:
    if {"-h", "--help"} & set(arguments):
        say(HELP)
        return 0
    line = CommandLine.parse(arguments)
    if line.is_sweep:
        refuse_sweep_under_launcher()
    jobs = SweepJobs()
    run_jobs = partial(_run_jobs, jobs)
    run_jobs(line)
    if (sweep := SweepWatcher.latest) is None:
        return 0

    max_seeds = jobs.max_seeds(sweep)
    import_for_good("vitmask.cli.sweep_rounds").conclude(sweep.directory, line, max_seeds, run_jobs)
    if (best := sweep.directory / "optimization_results.yaml").exists():  # from Hydra's Optuna sweeper
        say(f"\nThe sweeper's result, from {best}:\n{best.read_text().rstrip()}")
    if jobs.failures:
        raise VitmaskError(f"Not every job of the sweep finished. The first to fail: {jobs.failures[0]}")
    return 0


def _run_jobs(jobs: SweepJobs, line: CommandLine) -> None:
    """The one run or all the jobs that the command line stands for."""
    SweepWatcher.latest = None
    try:
        run_hydra(partial(_job, jobs, line), line)
    except Exception as error:
        if SweepWatcher.latest is None:
            raise
        if isinstance(error, ConfigError):
            remove_if_no_job_ran(SweepWatcher.latest.directory)
            raise
        jobs.failures.append(str(error))
    if SweepWatcher.latest is not None:
        jobs.run_waiting(SweepWatcher.latest)


def _job(jobs: SweepJobs, line: CommandLine, config: DictConfig) -> float | None:
    """Returns the final top-1, for a sweeper to optimise."""
    if HydraConfig.get().mode == RunMode.MULTIRUN:
        return jobs.take(line, config)
    path, settings = output_dir(), settings_of(config)
    if strays := line.keys & SWEEP_KEYS:
        raise ConfigError(f"{strays.pop()} would do nothing for a single run. Add -m, or leave it out.")
    command = ["vitmask", "train", *line.overrides, *line.written_flags()]
    import_for_good("vitmask.cli.launch").launch("train", settings, path, command)
    return top1_of(path)
