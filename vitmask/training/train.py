"""One rank's part in a training run, from settings to the closing summary."""

import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning import Trainer
from lightning.pytorch.utilities import rank_zero_only

from vitmask.attention.registry import source_digest
from vitmask.data.pipeline.order import derive_seed
from vitmask.distributed.ranks import Ranks
from vitmask.distributed.signals import StopSignals
from vitmask.errors import ConfigError
from vitmask.models.control import nudge_weights
from vitmask.runs.directory import Record, RunDirectory
from vitmask.runs.recipe import recipe_of
from vitmask.runs.resuming import earlier_run
from vitmask.runs.status import running
from vitmask.settings import Settings
from vitmask.settings.keys import flatten
from vitmask.targets import locate
from vitmask.terminal import duration, progress, say
from vitmask.training._compat import drive_by_step
from vitmask.training.callbacks.checkpoints import CheckpointFiles
from vitmask.training.callbacks.health import GradientWatch, UnreadableWatch
from vitmask.training.callbacks.metrics import MetricsWriter
from vitmask.training.callbacks.probes import Prober
from vitmask.training.callbacks.run import RunCallback
from vitmask.training.callbacks.speed import Speedometer
from vitmask.training.dry_run import DryRun, dry_run
from vitmask.training.job import Job
from vitmask.training.loggers import RunLogger, UserLoggers
from vitmask.training.metrics import describe_scores
from vitmask.training.module import ViTClassifier
from vitmask.training.optimizer import build_optimizer, needs_second_derivative
from vitmask.training.record import new_record
from vitmask.training.schedule import Schedule
from vitmask.training.setup import Setup, load_inputs, set_up
from vitmask.training.start import Start, find_start
from vitmask.training.state import restore_training
from vitmask.training.trainer import build_callbacks, build_trainer

_STEPS_BETWEEN_GPU_READS = 20


def train(job: Job, ranks: Ranks, signals: StopSignals) -> None:
    # Under torchrun, each rank has stamped a directory with its own clock.
    settings, run = job.settings, RunDirectory(ranks.from_main(job.path))
    vars(rank_zero_only)["rank"] = ranks.rank  # Lightning read it at import, before the ranks were forked
    with ExitStack() as stack:
        if ranks.is_main:
            stack.enter_context(run.locked())

        # Is it a new run, a stopped one, or one that is done?
        backend, dataset = load_inputs(job)
        record = new_record(job, dataset, ranks) | _code_fingerprints(settings, backend)
        ranks.confirm_same(_what_ranks_share(settings, record))
        earlier = ranks.from_main(earlier_run(run, record) if ranks.is_main else None)
        if earlier and earlier["status"] == "finished":
            ranks.say(f"{run.path} is finished already, so it is skipped.")
            return
        start = find_start(settings, run, ranks)

        # Build all that can be refused, before anything is written.
        setup = set_up(replace(job, settings=start.settings), ranks, backend, dataset, start.take_weights())
        assert dataset.train is not None
        schedule = Schedule.of(settings, len(dataset.train.labels))
        start.require_fit(schedule.steps, has_new_head=setup.head.is_new)
        if start.is_new_control:
            nudge_weights(setup.model, derive_seed(settings.seed, "control"))
        module, data = _module(settings, setup, schedule).to(ranks.device), setup.data
        data.epoch_steps = schedule.epoch_steps
        images, _ = data.on_device(data.training.first_images(start.step, 2))
        trial = dry_run(module, images, setup.head.outputs, ranks.hardware.dtype)
        ranks.say(f"Attention: {settings.attention.title} {trial.summary()}")
        trainer, callback = _trainer(job, ranks, signals, run, setup, module, schedule, trial, start)
        ranks.say(
            f"Training: {schedule.steps:,} steps of {settings.data.batch_size:,} images, seed "
            f"{settings.seed}, {ranks.hardware.summary()}{start.summary()}"
        )

        # From here a signal waits for the end of the step. The run starts once that holds on every rank.
        signals.defer()
        ranks.barrier()
        if ranks.is_main:
            run.rewind(start.step)
            record |= setup.record() | {"steps": schedule.steps, "first_step": start.step}
            record["attention"] |= trial.record()
            record["unreadable"] = callback.metrics.unreadable.known
            if earlier:
                record |= {key: earlier[key] for key in ("id", "created", "command", "cwd")}
                record |= {"first_step": earlier.get("first_step", 0), "best": earlier.get("best")}
            wandb = settings.logger.mirrors_to_wandb and not settings.trainer.fast_dev_run
            stack.enter_context(running(run, record, ranks.first_failure, wandb=wandb))
            loggers = callback.metrics.loggers
            stack.push(loggers.close)
            loggers.start(record["config"], run.rows() if loggers.loggers else [])

        started = time.perf_counter()
        shown = ranks.is_main and settings.trainer.enable_progress_bar and not trainer.progress_bar_callback
        with progress("Training", schedule.steps, start.step, shown=shown) as callback.update_bar:
            trainer.fit(module, datamodule=data)
            if data.validation_images and callback.validated_step != trainer.global_step:
                trainer.validate(
                    module, datamodule=data, verbose=False
                )  # a callback stopped it after an epoch
        if ranks.is_main:
            _finish(run, callback, time.perf_counter() - started)


def _code_fingerprints(settings: Settings, backend: Any) -> Record:
    model = settings.model.target and source_digest(locate(settings.model.target, "model._target_"))
    return {"attention": {"source": settings.attention.fn and source_digest(backend)}, "model_source": model}


def _what_ranks_share(settings: Settings, record: Record) -> dict[str, Any]:
    """The recipe, and the settings that decide when ranks wait for each other. Paths may differ by node."""
    plain = settings.plain()
    facts = recipe_of(plain) | flatten({key: plain[key] for key in ("trainer", "checkpoint", "probes")})
    facts |= {
        key: Path(facts[key]).name for key in facts if key.endswith((".fn", "._target_")) and facts[key]
    }
    facts |= {"attention code": record["attention"]["source"], "model code": record["model_source"]}
    return facts | {"data": record["data"]["fingerprint"], "callbacks": list(settings.callbacks)}


def _module(settings: Settings, setup: Setup, schedule: Schedule) -> ViTClassifier:
    module = ViTClassifier(
        setup.model,
        label_smoothing=settings.augment.label_smoothing,
        seed=settings.seed,
        compile=settings.trainer.compile,
        mask_queries=settings.input.mask_queries,
        **settings.optim.plain() | {"warmup_steps": schedule.warmup_steps},
    )
    module.optimizer = build_optimizer(setup.model, settings.optim)
    attention = settings.attention
    is_fused = attention.name not in ("reference", "custom") and attention.arguments.get("kernel") != "math"
    if is_fused and needs_second_derivative(settings.optim):
        raise ConfigError(
            f"{settings.optim.name} needs second derivatives. Use attention=reference or "
            "attention.kernel=math."
        )
    return module


def _trainer(
    job: Job,
    ranks: Ranks,
    signals: StopSignals,
    run: RunDirectory,
    setup: Setup,
    module: ViTClassifier,
    schedule: Schedule,
    trial: DryRun,
    start: Start,
) -> tuple[Trainer, RunCallback]:
    """The Trainer at the run's first step, and the callback that does the run's own work."""
    settings, data, is_dev_run = job.settings, setup.data, bool(job.settings.trainer.fast_dev_run)
    state = start.take_state(module.optimizer, ranks)
    loggers = UserLoggers(
        {} if is_dev_run else settings.logger.lightning_loggers(), run.path, job.instantiate
    )
    logged = RunLogger(run.path)
    images = data.training.order.images
    unreadable = UnreadableWatch(
        state.get("unreadable", {}), images, settings.data.max_unreadable, ranks, run
    )
    data.on_unreadable = unreadable.found.update
    gradients = GradientWatch(list(module.trainable()), trial.unused, schedule.steps)
    usual_reads = _STEPS_BETWEEN_GPU_READS if ranks.device.type == "cuda" else 1
    callback = RunCallback(
        module,
        schedule,
        ranks,
        signals,
        metrics=MetricsWriter(module, data, ranks, run.metrics, logged, loggers, gradients, unreadable),
        read_every=settings.trainer.log_every_n_steps or usual_reads,
        checkpoints=None if is_dev_run else CheckpointFiles(run, settings.checkpoint),
        prober=Prober(module, data, ranks.hardware.dtype, trial.tokens, run.probes, loggers),
        speed=Speedometer(settings.data.batch_size, ranks.device, run.speed, loggers),
        about=setup.about(),
        resumed={key: state[key] for key in ("callbacks", "stop_requested") if key in state},
        saved_step=start.step if start.is_resume else None,
    )
    trainer = build_trainer(
        settings.trainer,
        schedule,
        ranks,
        run.path,
        callbacks=[*build_callbacks(settings.callbacks, job.instantiate), callback],
        loggers=[*loggers.loggers, logged],
        instantiate=job.instantiate,
        has_unused=bool(trial.unused),
    )
    drive_by_step(trainer, start.step, schedule.epoch_steps, callback.after_step, callback.validates)
    restore_training(trainer, module, state)
    return trainer, callback


def _finish(run: RunDirectory, callback: RunCallback, seconds: float) -> None:
    scores, step, steps = callback.module.scores, callback.trainer.global_step, callback.schedule.steps
    run.update(seconds=seconds, probe_seconds=callback.prober.seconds, result=scores, last_step=step)
    early = f", stopped early at step {step:,} of {steps:,}" if step < steps else ""
    say(f"Finished in {duration(seconds)}{early}: {describe_scores(scores)}", "bold green")
    if (best := run.read().get("best")) and best["step"] != step:
        say(f"Best: {best['monitor']} {best['value']:.4g} at step {best['step']:,}, in {run.best_checkpoint}")
    if unreadable := callback.metrics.unreadable.known:
        say(f"{len(unreadable):,} unreadable training image(s) were replaced; run.json names them.")
    say(f"Files: {run.path}")
