"""Build a run's Lightning objects from its settings: the module, and the Trainer with all around it."""

from lightning import Trainer

from vitmask.distributed.ranks import Ranks
from vitmask.distributed.signals import StopSignals
from vitmask.errors import ConfigError
from vitmask.runs.directory import RunDirectory
from vitmask.settings import Settings
from vitmask.training._compat import drive_by_step
from vitmask.training.callbacks.checkpoints import CheckpointFiles
from vitmask.training.callbacks.health import GradientWatch, UnreadableWatch
from vitmask.training.callbacks.metrics import MetricsWriter
from vitmask.training.callbacks.probes import Prober
from vitmask.training.callbacks.run import RunCallback
from vitmask.training.callbacks.speed import Speedometer
from vitmask.training.dry_run import DryRun
from vitmask.training.job import Job
from vitmask.training.loggers import RunLogger, UserLoggers
from vitmask.training.module import ViTClassifier
from vitmask.training.optimizer import build_optimizer, needs_second_derivative
from vitmask.training.schedule import Schedule
from vitmask.training.setup import Setup
from vitmask.training.start import Start
from vitmask.training.state import restore_training
from vitmask.training.trainer import build_callbacks, build_trainer

_STEPS_BETWEEN_GPU_READS = 20


def build_module(settings: Settings, setup: Setup, schedule: Schedule) -> ViTClassifier:
    module = ViTClassifier(
        setup.model,
        label_smoothing=settings.augment.label_smoothing,
        seed=settings.seed,
        compile=settings.trainer.compile,
        mask_queries=settings.input.mask_queries,
        **settings.optim.plain() | {"warmup_steps": schedule.warmup_steps},
    )
    module.optimizer = build_optimizer(setup.model, settings.optim)
    return module


def build_run(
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
    if needs_second_derivative(settings.optim) and not trial.has_second_derivative:
        raise ConfigError(
            f"{settings.optim.name} needs second derivatives, which fused kernels and masked_safe lack. Use "
            "attention=reference, or other attention in plain operations at every site."
        )
    state = start.take_state(setup.model, module.optimizer, ranks)
    loggers = UserLoggers(
        {} if is_dev_run else settings.logger.lightning_loggers(), run.path, job.instantiate
    )
    logged = RunLogger(run.path)
    images = data.training.order.images
    unreadable = UnreadableWatch(
        state.get("unreadable", {}), images, settings.data.max_unreadable, ranks, run
    )
    data.on_unreadable = unreadable.found.update
    gradients = GradientWatch(dict(setup.model.named_parameters()), trial.unused, schedule.steps)
    usual_reads = _STEPS_BETWEEN_GPU_READS if ranks.device.type == "cuda" else 1
    advice = None if settings.data.name == "sample" else data.what_would_help
    callback = RunCallback(
        module,
        schedule,
        ranks,
        signals,
        metrics=MetricsWriter(module, data, ranks, run.metrics, logged, loggers, gradients, unreadable),
        read_every=settings.trainer.log_every_n_steps or usual_reads,
        checkpoints=None if is_dev_run else CheckpointFiles(run, settings.checkpoint),
        prober=Prober(module, data, ranks.hardware.dtype, trial.tokens, run.probes, loggers),
        speed=Speedometer(settings.data.batch_size, ranks.device, run.speed, loggers, advice),
        about=setup.about(),
        resumed={key: state[key] for key in ("callbacks", "stop_requested") if key in state},
        saved_step=start.step if start.is_resume else None,
    )
    data.on_loaded = callback.speed.stop_waiting
    trainer = build_trainer(
        settings.trainer,
        schedule,
        ranks,
        run.path,
        callbacks=[*build_callbacks(settings.callbacks, job.instantiate), callback],
        loggers=[*loggers.loggers, logged],
        instantiate=job.instantiate,
        has_unused=bool(trial.unused),
        buffers_change=trial.buffers_change,
    )
    drive_by_step(trainer, start.step, schedule.epoch_steps, callback.after_step, callback.validates)
    restore_training(trainer, module, state)
    return trainer, callback
