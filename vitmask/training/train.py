"""`vitmask train`: a whole training run, from its settings to the closing summary."""

import os
import shlex
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_only

from vitmask.data.batches import derive_seed
from vitmask.distributed.ranks import Ranks
from vitmask.distributed.signals import StopSignals
from vitmask.errors import ChosenOnTestError, ConfigError, Interrupted
from vitmask.models.build import nudge_weights
from vitmask.numerics.probes import TOKENS
from vitmask.recording.recorder import Recorder
from vitmask.recording.replay import digest_of
from vitmask.recording.speed import device_name
from vitmask.runs.directory import Record, RunDirectory
from vitmask.runs.resuming import earlier_run, recipe_of
from vitmask.runs.wandb_access import require_valid_project
from vitmask.settings import CheckpointSettings, Settings
from vitmask.settings.keys import flatten
from vitmask.terminal import duration, progress, some_of, warn
from vitmask.training.checkpoints import Checkpoints, Start, find_start
from vitmask.training.dry_run import DryRun, dry_run
from vitmask.training.job import Job
from vitmask.training.loggers import RunLogger
from vitmask.training.loop import ResumableFitLoop, RunCallback, StepLoop
from vitmask.training.monitors import GradientMonitor, UnreadableMonitor
from vitmask.training.optimizer import build_optimizer, needs_second_derivative
from vitmask.training.pickles import require_harmless_pickles
from vitmask.training.schedule import Schedule
from vitmask.training.scores import describe_scores
from vitmask.training.setup import Setup, load_inputs, set_up
from vitmask.training.trainer import build_callbacks, build_trainer

_KEPT = ("command", "cwd", "job", "backend_version", "first_step", "best")  # of an earlier attempt's record
_ADDRESSES = ("._target_", ".fn", ".reference", ".score_mod", ".mask_mod")


def train(job: Job, ranks: Ranks, signals: StopSignals) -> None:
    """Run one rank's part of a training run."""
    # Under torchrun, each rank has stamped a directory with its own clock.
    settings, run, hardware = job.settings, RunDirectory(ranks.from_main(job.path)), ranks.hardware
    vars(rank_zero_only)["rank"] = ranks.rank  # Lightning read it at import, before the ranks were forked
    if wandb := settings.logger.mirrors_to_wandb and not settings.trainer.fast_dev_run:
        require_valid_project(settings.logger.project)
    with ExitStack() as stack:
        if ranks.is_main:
            stack.enter_context(run.locked())

        # Is it a new run, a stopped one, or one that is done?
        attention, dataset = load_inputs(job)
        record = job.record(dataset, hardware.precision) | job.code_fingerprints()
        ranks.confirm_same(_what_ranks_share(settings, record))
        earlier = ranks.from_main(earlier_run(run, record) if ranks.is_main else None)
        if earlier and earlier["status"] == "finished":
            ranks.say(f"{run.path} is finished already, so it is skipped.")
            return
        if earlier and earlier["devices"]:
            _keep_threads(earlier["devices"], ranks)
        if ranks.is_main and earlier and not settings.checkpoint.trust_pickles:
            require_harmless_pickles(run)
        start = find_start(settings, run, ranks)
        if ranks.is_main and start.weights and not start.step:
            record["weights_digest"] = digest_of(start.weights.state.values())

        # Build all that can be refused, before anything is written.
        assert dataset.train is not None
        schedule = Schedule.of(settings, len(dataset.train.labels), on_gpu=ranks.device.type == "cuda")
        setup = set_up(
            replace(job, settings=start.settings),
            ranks,
            attention,
            dataset,
            start.take_weights(),
            same_data=start.has_same_data,
            label_smoothing=settings.augment.label_smoothing,
            seed=settings.seed,
            compile=settings.trainer.compile,
            **settings.optim.plain() | {"warmup_steps": schedule.warmup_steps},
        )
        start.require_fit(schedule.steps, has_new_head=setup.head.is_new)
        module, data = setup.module, setup.data
        module.is_read_later = True
        module.set_progress(start.step, schedule.steps)
        data.epoch_steps, data.steps = schedule.epoch_steps, schedule.steps
        at_full_size = data.training.first_images(start.step, 2)._replace(step=None)
        first_batch = data.on_device(at_full_size)
        dry = dry_run(setup, first_batch[0], hardware.dtype)
        ranks.say(f"Attention: {settings.attention.title} {dry.summary()}")
        if not dry.sites:
            schedule = replace(schedule, probe_every=None)

        record |= setup.record() | {"steps": schedule.steps, "first_step": start.step, "flops": dry.flops}
        record["attention"] |= dry.record()
        recorder = Recorder(run, record, ranks.device, ranks.rank, ranks.world, hardware.nodes)
        if ranks.is_main and earlier:  # read again, since `best` goes with a damaged best.ckpt
            recorder.go_on_from(run.read(), *_KEPT, *(["weights_digest"] if start.is_resume else []))
        if ranks.is_main and not start.is_resume:
            recorder.note_start(module.replay(first_batch, hardware.dtype))
        if start.is_new_control:  # only now, since the control starts from its baseline's weights
            nudge_weights(module.model, derive_seed(settings.seed, "control"))
        trainer, callback = _build_loop(job, ranks, signals, recorder, setup, schedule, dry, start)
        ranks.say(
            f"Training: {schedule.steps:,} steps of {settings.data.batch_size:,} images, seed "
            f"{settings.seed}, {hardware.summary()}{_host_summary(data.workers)}{start.summary()}"
        )
        if ranks.is_main:
            _rewind(run, start.step, recorder.record["first_step"])

        # From here a signal waits for the end of the step. The run starts once that holds on every rank.
        signals.defer()
        ranks.barrier()
        stack.enter_context(
            recorder.running(ranks.first_failure, wandb=wandb, is_stopping=lambda: bool(signals.received))
        )
        if ranks.is_main and callback.logger.others:
            stack.push(callback.logger.close_others)
            callback.logger.start_others(record["config"], run.rows())
        _fit(trainer, callback, start.step, shows_bar=settings.trainer.enable_progress_bar)


def _build_loop(
    job: Job,
    ranks: Ranks,
    signals: StopSignals,
    recorder: Recorder,
    setup: Setup,
    schedule: Schedule,
    dry: DryRun,
    start: Start,
) -> tuple[Trainer, RunCallback]:
    """The Trainer at the run's first step, and the callback that does the run's own work."""
    settings, module, data, folder = job.settings, setup.module, setup.data, recorder.files.path
    build_optimizer(module.model, settings.optim, module.usage, resumes=start.is_resume)  # for its refusals
    if dry.strays and not start.is_resume:
        raise ConfigError(
            f"The attention uses {dry.strays} parameter(s) that the model does not hold, so they would be "
            "neither trained nor saved. Make it an nn.Module class that creates them in __init__."
        )
    if needs_second_derivative(settings.optim) and not dry.has_second_derivative:
        raise ConfigError(
            f"{settings.optim.name} needs second derivatives, which fused kernels and masked_safe lack. Use "
            "attention=reference, or other attention in plain operations at every site."
        )
    callbacks, saving = build_callbacks(settings.callbacks, job.instantiate), settings.checkpoint
    if data.dataset.is_unnamed_test and not settings.data.legacy_reading:
        saving = _choosing_nothing(saving, callbacks)
    is_dev_run, resumed = bool(settings.trainer.fast_dev_run), start.loop_state()
    logger = RunLogger(folder, {} if is_dev_run else settings.logger.lightning_loggers(), job.instantiate)
    saved_step = start.step if start.is_resume else None
    known = recorder.record["unreadable"] = resumed.get("unreadable", {})
    unreadable = UnreadableMonitor(known, data.training.order.images, settings.data.max_unreadable, recorder)
    data.on_unreadable, data.on_loaded = unreadable.found.update, recorder.speed.stop_waiting
    recorder.loggers = logger.send_to_others
    if settings.data.name != "sample":
        recorder.speed.advice = lambda share: "" if data.is_filling_memory else data.what_would_help(share)
    callback = RunCallback(
        module,
        data,
        schedule,
        ranks,
        signals,
        recorder,
        logger,
        checkpoints=None if is_dev_run else Checkpoints(recorder, saving, setup.about(), saved_step),
        gradients=GradientMonitor(dict(module.model.named_parameters()), dry.unused, schedule.steps),
        unreadable=unreadable,
        probe_images=-(-TOKENS // dry.tokens),
        resumed=resumed,
    )
    trainer = build_trainer(
        settings.trainer,
        schedule,
        ranks,
        folder,
        callbacks=[*callbacks, callback],
        loggers=[*logger.others, logger],
        instantiate=job.instantiate,
        has_unused=bool(dry.unused),
        buffers_change=dry.buffers_change,
    )
    steps = StepLoop(trainer, callback.after_step, callback.validates)
    trainer.fit_loop = ResumableFitLoop(steps, start.step, schedule.epoch_steps)
    start.restore(module, trainer.scaler, ranks)
    return trainer, callback


def _choosing_nothing(saving: CheckpointSettings, callbacks: list[Callback]) -> CheckpointSettings:
    """The settings with no best.ckpt by a validation score. Raises if the user asked for such a choice."""
    monitors = {type(callback).__name__: getattr(callback, "monitor", None) for callback in callbacks}
    monitors["checkpoint.monitor"] = saving.changed().get("monitor")
    monitors["A W&B sweep"] = "val/" if "WANDB_SWEEP_ID" in os.environ else None
    for chooser, monitor in monitors.items():
        if str(monitor).startswith("val"):
            raise ChosenOnTestError(chooser)
    return saving if monitors["checkpoint.monitor"] else saving.model_copy(update={"monitor": None})


def _fit(trainer: Trainer, callback: RunCallback, first_step: int, *, shows_bar: bool) -> None:
    module, data, ranks, recorder = callback.module, callback.data, callback.ranks, callback.recorder
    steps, run, started = callback.schedule.steps, recorder.files, time.perf_counter()
    shown = shows_bar and ranks.is_main and not trainer.progress_bar_callback
    try:
        with progress("Training", steps, first_step, shown=shown) as callback.update_bar:
            trainer.fit(module, datamodule=data)
            if data.validation_images and recorder.record.get("validated_step") != trainer.global_step:
                # A callback has stopped it at the end of an epoch, after the chance to validate.
                trainer.validate(module, datamodule=data, verbose=False)
    except Interrupted:
        ranks.say(f"Stopped. To go on: vitmask resume {shlex.quote(str(run.path))}")
        raise
    step = recorder.record["last_step"] = trainer.global_step
    early = f", stopped early at step {step:,} of {steps:,}" if step < steps else ""
    took = duration(time.perf_counter() - started)
    scores = describe_scores(module.scores) + data.dataset.score_note() * bool(module.scores)
    ranks.say(f"Finished in {took}{early}: {scores}", "bold green")
    if data.dataset.is_unnamed_test and not recorder.record.get("best"):
        ranks.say("No best.ckpt was chosen on the test images. For one, validate with data.val_fraction=0.1.")
    if (best := recorder.record.get("best")) and best["step"] != step:
        score = f"{best['monitor']} {best['value']:.4g}"
        ranks.say(f"Best: {score} at step {best['step']:,}, in {run.best_checkpoint}")
    if unreadable := callback.unreadable.known:
        ranks.say(f"{len(unreadable):,} unreadable training image(s) were replaced; run.json names them.")
    ranks.say(f"Files: {run.path}")


def _what_ranks_share(settings: Settings, record: Record) -> dict[str, Any]:
    """The recipe, and the settings that decide when ranks wait for each other. Paths may differ by node."""
    plain = settings.plain()
    facts = recipe_of(plain) | flatten({key: plain[key] for key in ("trainer", "checkpoint", "probes")})
    facts |= {key: Path(str(facts[key])).name for key in facts if key.endswith(_ADDRESSES) and facts[key]}
    facts |= {"attention code": record["attention"]["fingerprint"], "model code": record["model_source"]}
    return facts | {"data": record["data"]["fingerprint"], "callbacks": list(settings.callbacks)}


def _keep_threads(before: dict[str, Any], ranks: Ranks) -> None:
    """Go on with as few threads as the run had on such a CPU, since they decide the order of sums."""
    now = {"type": "cpu", "name": device_name(ranks.device), "per_node": ranks.hardware.per_node}
    if "OMP_NUM_THREADS" not in os.environ and now.items() <= before.items():
        torch.set_num_threads(min(before["threads"], torch.get_num_threads()))


def _host_summary(workers: int) -> str:
    threads = torch.get_num_threads()
    loader = f" and {workers} loader worker{'s' * (workers > 1)}" if workers else ""
    return f", {threads} thread{'s' * (threads > 1)}{loader} per process"


def _rewind(run: RunDirectory, step: int, first_step: int) -> None:
    if not run.checkpoints() and (rows := run.metrics.read()):
        warn(f"{run.path} has no checkpoint, so its steps up to {rows[-1]['step']:,} are trained again.")
    run.rewind(step)
    if missing := run.missing_steps(first_step, step):
        warn(
            f"{run.metrics.path} lacks step {some_of(map(str, missing))}, from before the checkpoint. The "
            "weights are not affected, but the curve keeps that gap."
        )
