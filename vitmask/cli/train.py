"""The commands that start jobs: `vitmask train`, `eval` and `resume`."""

import os
from functools import partial
from pathlib import Path
from typing import Any, Literal

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from vitmask.cli.compose import HydraApp, Task, compose, job_config, job_directory, show
from vitmask.cli.earlier_runs import register_stored, using_weights
from vitmask.cli.overrides import GROUPS, CommandLine, as_typed
from vitmask.cli.tools import compare
from vitmask.distributed.cluster import find_launcher, refuse_sweep_under_launcher
from vitmask.errors import ChosenOnTestError, ConfigError, RunError, VitmaskError
from vitmask.runs.commands import for_shell, key_of
from vitmask.runs.directory import RunDirectory
from vitmask.runs.resuming import require_resumable, with_sample_of
from vitmask.settings import DataSettings, Settings, SweepSettings
from vitmask.sweeps.jobs import Job
from vitmask.sweeps.running import JobQueue
from vitmask.targets import import_and_freeze
from vitmask.terminal import say, warn

_CHOICES = "\n".join(f"  {group + '=':<12}{', '.join(options)}" for group, options in GROUPS.items())
_TRAIN_HELP = f"""\
usage: vitmask train [-m] [KEY=VALUE ...]

Train a ViT. With -m, sweep over comma-separated values and then compare the backends.

  vitmask train attention=reference
  vitmask train attention=my_file.py:my_attention
  vitmask train data=imagenet data.root=PATH experiment=vit_s16 trainer.devices=8
  vitmask train -m attention=sdpa,masked_safe seed=0,1,2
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
_EVAL_HELP = """\
usage: vitmask eval RUN_DIR [KEY=VALUE ...]
       vitmask eval model.weights=WEIGHTS [KEY=VALUE ...]

Score weights on the validation split, and write predictions.csv and classes.csv. It takes the keys of
`vitmask train`.

  vitmask eval outputs/RUN
  vitmask eval outputs/RUN/checkpoints/best.ckpt attention=masked_safe
  vitmask eval data=imagenet data.root=PATH model.weights=google/vit-base-patch16-224
  vitmask eval -m model.weights=outputs/A,outputs/B data.image_size=224,384

RUN_DIR, or one of its checkpoints, is scored on that run's own data, unless you choose other data.
WEIGHTS is a run directory, a checkpoint, an export, a weights file, or a Hub id of timm or transformers.
The architecture, the attention and the preprocessing follow the weights, unless you choose others."""
_FLAGS_THAT_SHOW = {"--cfg", "--resolve", "--info", "--hydra-help", "--shell-completion"}
_SWEEP_KEYS = {"sweep.parallel", "sweep.max_seeds"}


def train(arguments: list[str]) -> None:
    line = CommandLine(arguments)
    if (app := _app_to_run(line, _TRAIN_HELP)) is None:
        return
    if app.is_sweep:
        _sweep(app)
    elif strays := line.keys & _SWEEP_KEYS:
        raise ConfigError(f"{strays.pop()} would do nothing for a single run. Add -m, or leave it out.")
    else:
        app.run(partial(_single_job, "train", line, []))


def evaluate(arguments: list[str]) -> None:
    first = next((argument for argument in arguments if argument not in ("-m", "--multirun")), "-")
    is_source = os.path.exists(first) or not ("=" in first or first.startswith("-"))
    line = CommandLine(arguments := [part for part in arguments if not (is_source and part == first)])
    if "from_run" in line.keys:
        raise ConfigError("from_run is for `vitmask train`. To score a run, use `vitmask eval RUN_DIR`.")
    config_name, source = None, [first] if is_source else []
    if is_source:
        overrides, config_name = using_weights(first, arguments)
        line = CommandLine(overrides)
    if app := _app_to_run(line, _EVAL_HELP, config_name):
        run = partial(_sweep_evaluations, app) if app.is_sweep else app.run
        run(partial(_single_job, "eval", line, source))


def resume(run_dir: Path, overrides: list[str], config_dir: str | None) -> None:
    if ((run := RunDirectory(run_dir)).path / "multirun.yaml").exists():
        again = for_shell("hydra.sweep.dir", run.path)
        raise RunError(f"{run.path} is a sweep. Run its command again with {again}.")
    require_resumable(run)
    arguments = [*overrides, *([f"--config-dir={config_dir}"] if config_dir else [])]
    line = CommandLine(arguments)
    for group in line.keys & GROUPS.keys() - {"logger", "callbacks"}:
        onward = for_shell("from_run", run.path)
        raise ConfigError(f"Another {group} makes it another run. Start that with `vitmask train {onward}`.")
    settings = Settings.parse(compose(arguments, register_stored(run, line, resuming=True)))
    _launch("train", settings, run.path, run.read()["command"])


def _app_to_run(line: CommandLine, help_text: str, config_name: str | None = None) -> HydraApp | None:
    """The composed command. None if it only asked to be shown something, which is then done."""
    if line.options.help:
        say(help_text)
    elif line.options.experimental_rerun:
        raise ConfigError("A run keeps no pickled config to rerun. Use `vitmask resume RUN_DIR`.")
    elif line.flags.keys() & _FLAGS_THAT_SHOW:
        show(line, config_name or _primary_config(line))
    else:
        return HydraApp(line, config_name or _primary_config(line))
    return None


def _primary_config(line: CommandLine) -> str:
    """The name of the config that the overrides change: train.yaml, or what `from_run` stored."""
    if not any(parents := line.values_of("from_run")):
        return "train"
    if len(parents) > 1:
        raise ConfigError("from_run takes one run. Start a sweep for each, and then run `vitmask compare`.")
    if conflicts := {*line.keys, *line.flags} & {"model", "model.name", "model.weights", "--config-name"}:
        raise ConfigError(
            f"from_run takes its config, model and weights from that run, so {conflicts.pop()} would be "
            "ignored. Leave it out, or start a new run with model.weights in place of from_run."
        )
    return register_stored(RunDirectory.with_checkpoint(Path(parents[0]).expanduser())[0], line)


def _single_job(
    kind: Literal["train", "eval"], line: CommandLine, source: list[str], config: DictConfig
) -> None:
    """Hydra's task for a single run, or a job of a sweep of evaluations. `source` has any RUN_DIR."""
    path, values = job_directory(), job_config(config)
    earlier = Path(str(values["model"].get("weights"))) if kind == "eval" else path
    settings = Settings.parse(with_sample_of(values, earlier))
    if kind == "eval" and settings.model.weights is None:
        raise ConfigError(
            "There is nothing to score. Set model.weights to a file or a Hub id, or give a RUN_DIR first."
        )
    in_sweep = HydraConfig.get().mode == RunMode.MULTIRUN
    typed = _job_arguments(line) if in_sweep else [*line.typed, *line.config_flags]
    typed = [part for part in typed if not (source and key_of(part) == "model.weights")]
    _launch(kind, settings, path, ["vitmask", kind, *source, *typed], isolate=in_sweep, number=_job_number())


def _sweep(app: HydraApp) -> None:
    """Run the jobs that were typed, add seeds until the outcomes settle, and give the comparison."""
    refuse_sweep_under_launcher()
    settings, directory = SweepSettings.parse(app.value("sweep") or {}), app.directory
    is_queued = app.launches_here and app.is_grid
    if settings.parallel not in (None, 1) and not is_queued:
        warn("sweep.parallel did nothing: with this launcher or sweeper, Hydra decides what runs when.")
    if settings.max_seeds and not app.is_grid:
        warn("sweep.max_seeds did nothing: this sweeper chooses its own jobs.")
    # Hydra's callbacks expect a job to be over when its task returns.
    parallel = settings.parallel or (1 if app.config.hydra.callbacks else None)
    queue, line = JobQueue(directory, parallel), app.line

    def task(config: DictConfig) -> float | None:
        command = ["vitmask", "train", *_job_arguments(line)]
        train_alone = partial(_launch, "train", command=command, isolate=True, number=_job_number())
        job = Job(_job_number(), job_directory(), with_sample_of(job_config(config), directory), train_alone)
        if not app.is_grid and _validates_on_test(job.config["data"]):
            raise ChosenOnTestError("The sweeper")
        return queue.submit(job) if is_queued else job.run()

    def run_round(*overrides: str) -> None:
        try:
            app.sweep(task, *overrides)
        except ConfigError:
            raise
        except Exception as error:  # Hydra runs the other jobs, and then raises the first one's error
            queue.failures.append(str(error).partition("\n")[0])
        queue.run_waiting()

    run_round()
    comparison = import_and_freeze("vitmask.sweeps.settling").settle(
        directory,
        settings.max_seeds if app.is_grid else None,
        lambda seeds: run_round(f"seed={','.join(map(str, seeds))}"),
    )
    if comparison is not None:
        compare([directory])
    if (best := directory / "optimization_results.yaml").exists():  # from Hydra's Optuna sweeper
        say(f"\nThe sweeper's result, from {best}:\n{best.read_text().rstrip()}")
    if queue.failures:
        raise VitmaskError(f"Not every job of the sweep finished. The first to fail: {queue.failures[0]}")


def _validates_on_test(data: dict[str, Any]) -> bool:
    from vitmask.data.files import list_files

    settings = DataSettings.parse(data)
    is_folder = bool(settings.root and not settings.target)
    return is_folder and list_files(settings, need_train=False, quiet=True).is_unnamed_test


def _sweep_evaluations(app: HydraApp, task: Task) -> None:
    """Score each combination, and give the table of those that finished."""
    failure, launcher = None, find_launcher()
    try:
        app.sweep(task)
    except Exception as error:  # Hydra runs the other jobs, and then raises the first one's error
        failure = error
    if any(app.directory.rglob("predictions.csv")) and not (launcher and launcher.address.rank):
        compare([app.directory])
    if failure:
        raise failure


def _job_number() -> int:
    hydra = HydraConfig.get()
    return hydra.job.num + 1 if hydra.mode == RunMode.MULTIRUN else 1


def _job_arguments(line: CommandLine) -> list[str]:
    """The arguments that run the sweep's current job on its own."""
    overrides = [
        as_typed(part) for part in HydraConfig.get().overrides.task if key_of(part) not in _SWEEP_KEYS
    ]
    search_path = [part for part in line.typed if key_of(part) == "hydra.searchpath"]
    return [*overrides, *line.config_flags, *search_path]


def _launch(
    kind: Literal["train", "eval"], settings: Settings, path: Path, command: list[str], **options: Any
) -> None:
    import_and_freeze("vitmask.cli.launch").launch(kind, settings, path, command, **options)
