"""One rank's part in a training run, from settings to the closing summary."""

import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_only

from vitmask.data.pipeline.order import derive_seed
from vitmask.distributed.ranks import Ranks
from vitmask.distributed.signals import StopSignals
from vitmask.models.control import nudge_weights
from vitmask.runs.directory import Record, RunDirectory
from vitmask.runs.recipe import recipe_of
from vitmask.runs.resuming import earlier_run
from vitmask.runs.status import running
from vitmask.runs.wandb_access import require_valid_project
from vitmask.settings import Settings
from vitmask.settings.keys import flatten
from vitmask.terminal import duration, progress, say, some_of, warn
from vitmask.training.build import build_module, build_run
from vitmask.training.callbacks.run import RunCallback
from vitmask.training.dry_run import dry_run
from vitmask.training.job import Job
from vitmask.training.metrics import describe_scores
from vitmask.training.record import code_fingerprints, new_record
from vitmask.training.schedule import Schedule
from vitmask.training.setup import load_inputs, set_up
from vitmask.training.start import find_start

_ADDRESSES = ("._target_", ".fn", ".reference", ".score_mod", ".mask_mod")


def train(job: Job, ranks: Ranks, signals: StopSignals) -> None:
    # Under torchrun, each rank has stamped a directory with its own clock.
    settings, run = job.settings, RunDirectory(ranks.from_main(job.path))
    vars(rank_zero_only)["rank"] = ranks.rank  # Lightning read it at import, before the ranks were forked
    if wandb := settings.logger.mirrors_to_wandb and not settings.trainer.fast_dev_run:
        require_valid_project(settings.logger.project)
    with ExitStack() as stack:
        if ranks.is_main:
            stack.enter_context(run.locked())

        # Is it a new run, a stopped one, or one that is done?
        attention, dataset = load_inputs(job)
        record = new_record(job, dataset, ranks) | code_fingerprints(settings)
        ranks.confirm_same(_what_ranks_share(settings, record))
        earlier = ranks.from_main(earlier_run(run, record) if ranks.is_main else None)
        if earlier and earlier["status"] == "finished":
            ranks.say(f"{run.path} is finished already, so it is skipped.")
            return
        start = find_start(settings, run, ranks)

        # Build all that can be refused, before anything is written.
        as_saved = replace(job, settings=start.settings)
        setup = set_up(
            as_saved, ranks, attention, dataset, start.take_weights(), same_data=start.has_same_data
        )
        assert dataset.train is not None
        schedule = Schedule.of(settings, len(dataset.train.labels))
        start.require_fit(schedule.steps, has_new_head=setup.head.is_new)
        if start.is_new_control:
            nudge_weights(setup.model, derive_seed(settings.seed, "control"))
        module, data = build_module(settings, setup, schedule).to(ranks.device), setup.data
        data.epoch_steps = schedule.epoch_steps
        images, _ = data.on_device(data.training.first_images(start.step, 2))
        trial = dry_run(module, images, setup, ranks.hardware.dtype)
        ranks.say(f"Attention: {settings.attention.title} {trial.summary()}")
        trainer, callback = build_run(job, ranks, signals, run, setup, module, schedule, trial, start)
        ranks.say(
            f"Training: {schedule.steps:,} steps of {settings.data.batch_size:,} images, seed "
            f"{settings.seed}, {ranks.hardware.summary()}{_host_summary(data.workers)}{start.summary()}"
        )

        if ranks.is_main:
            _rewind(run, start.step, earlier.get("first_step", 0) if earlier else start.step)

        # From here a signal waits for the end of the step. The run starts once that holds on every rank.
        signals.defer()
        ranks.barrier()
        if ranks.is_main:
            record |= setup.record() | {"steps": schedule.steps, "first_step": start.step}
            record["attention"] |= trial.record()
            record["attention"]["options"] = sorted(getattr(attention.backend, "keywords", ()))
            record["unreadable"] = callback.metrics.unreadable.known
            if earlier:
                record |= {key: earlier[key] for key in ("id", "created", "command", "cwd")}
                record |= {"first_step": earlier.get("first_step", 0), "best": run.read().get("best")}
            stack.enter_context(running(run, record, ranks.first_failure, wandb=wandb, signals=signals))
            loggers = callback.metrics.loggers
            stack.push(loggers.close)
            loggers.start(record["config"], run.rows() if loggers.loggers else [])

        started = time.perf_counter()
        shown = ranks.is_main and settings.trainer.enable_progress_bar and not trainer.progress_bar_callback
        with progress("Training", schedule.steps, start.step, shown=shown) as callback.update_bar:
            trainer.fit(module, datamodule=data)
            if data.validation_images and callback.validated_step != trainer.global_step:
                # A callback has stopped it at the end of an epoch, after the chance to validate.
                trainer.validate(module, datamodule=data, verbose=False)
        if ranks.is_main:
            _finish(run, callback, time.perf_counter() - started)


def _what_ranks_share(settings: Settings, record: Record) -> dict[str, Any]:
    """The recipe, and the settings that decide when ranks wait for each other. Paths may differ by node."""
    plain = settings.plain()
    facts = recipe_of(plain) | flatten({key: plain[key] for key in ("trainer", "checkpoint", "probes")})
    facts |= {key: Path(str(facts[key])).name for key in facts if key.endswith(_ADDRESSES) and facts[key]}
    facts |= {"attention code": record["attention"]["fingerprint"], "model code": record["model_source"]}
    return facts | {"data": record["data"]["fingerprint"], "callbacks": list(settings.callbacks)}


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
