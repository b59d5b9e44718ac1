"""One rank's part in a training run, from settings to the closing summary."""

import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from lightning import Callback

from vitmask.attention import Backend
from vitmask.attention.loading import load_backend, source_digest
from vitmask.data.order import Order, derive_seed
from vitmask.data.source import Dataset
from vitmask.models.control import nudge_weights
from vitmask.models.weights import from_checkpoint, read_tensors, read_weights
from vitmask.processes import StopSignals
from vitmask.runs.directory import RunDirectory
from vitmask.runs.recipe import flatten, recipe_of
from vitmask.settings import Settings
from vitmask.terminal import duration, progress, say
from vitmask.training.assembly import Assembly, assemble, open_dataset
from vitmask.training.callbacks.checkpointing import Checkpointer
from vitmask.training.callbacks.display import Display
from vitmask.training.callbacks.probing import Prober
from vitmask.training.callbacks.recording import Recorder
from vitmask.training.callbacks.speed import Speedometer
from vitmask.training.claim import earlier_run, new_record, reporting
from vitmask.training.classifier import describe_scores
from vitmask.training.datamodule import ImageData, TrainingShare, ValidationShare, loader_workers
from vitmask.training.module import ViTModule
from vitmask.training.plan import Plan
from vitmask.training.ranks import Ranks
from vitmask.training.rehearsal import rehearse
from vitmask.training.trainer import build_trainer

_SAMPLE_HINT = ". For ImageNet, add data=imagenet data.root=PATH"


def train(settings: Settings, path: Path, command: list[str], ranks: Ranks, signals: StopSignals) -> None:
    # Under torchrun, each rank has stamped a directory with its own clock.
    run = RunDirectory(ranks.from_main(path))
    with ExitStack() as stack:
        if ranks.is_main:
            stack.enter_context(run.locked())
        backend = load_backend(settings.attention.name, settings.attention.fn, settings.attention.arguments)
        dataset = open_dataset(settings, need_train=True)
        record = new_record("train", settings, dataset, ranks, command)
        record["attention"] = {"source": source_digest(backend) if settings.attention.fn else None}
        ranks.confirm_same(_what_ranks_share(settings, record))

        earlier = ranks.from_main(earlier_run(run, record) if ranks.is_main else None)
        if earlier and earlier["status"] == "finished":
            ranks.say(f"{run.path} is finished already, so it is skipped.")
            return
        ranks.say(f"Data: {dataset.summary()}{_SAMPLE_HINT if settings.data.root is None else ''}")
        saved = ranks.from_main(
            read_tensors(run.checkpoint) if ranks.is_main and run.checkpoint.exists() else None
        )
        assembly, module, data = _prepare(settings, dataset, backend, ranks, saved, run)
        del saved
        ranks.say(f"Model: {assembly.summary()}")

        # From here a signal waits for the end of the step. The run starts once that holds on every rank.
        signals.defer()
        ranks.largest(0)
        if ranks.is_main:
            run.rewind(module.step)
            record |= {key: earlier[key] for key in ("id", "created", "command", "cwd")} if earlier else {}
            record |= {"steps": module.plan.steps, "model": assembly.design, "unreadable": module.unreadable}
            stack.enter_context(reporting(run, record, ranks, wandb=settings.logger.name == "wandb"))
        _fit(assembly, module, data, ranks, run, signals)


def _what_ranks_share(settings: Settings, record: dict[str, Any]) -> dict[str, Any]:
    """The recipe, and the settings that decide when ranks wait for each other. Paths may differ by node."""
    plain = settings.plain()
    facts = recipe_of(plain) | flatten({key: plain[key] for key in ("trainer", "checkpoint", "probes")})
    facts["attention.fn"] = settings.attention.fn and Path(settings.attention.fn).name
    return facts | {"attention code": record["attention"]["source"], "data": record["data"]["fingerprint"]}


def _prepare(
    settings: Settings,
    dataset: Dataset,
    backend: Backend,
    ranks: Ranks,
    saved: dict[str, Any] | None,
    run: RunDirectory,
) -> tuple[Assembly, ViTModule, ImageData]:
    assert dataset.train is not None
    if saved is not None:  # the checkpoint is all it takes, even if the first weights have gone
        as_saved = settings.model.model_copy(update={"follow_weights": True, "new_head": False})
        weights = from_checkpoint(saved, str(run.checkpoint))
        assembly = assemble(settings.model_copy(update={"model": as_saved}), dataset, backend, weights)
    else:
        source = settings.model.weights
        assembly = assemble(
            settings,
            dataset,
            backend,
            read_weights(source, use_ema=settings.model.use_ema) if source else None,
        )
        if settings.attention.name == "control":
            nudge_weights(assembly.classifier, derive_seed(settings.seed, "control"))

    plan = Plan.of(settings, len(dataset.train.labels))
    scaler = torch.GradScaler(ranks.device.type) if ranks.hardware.precision == "16-mixed" else None
    module = ViTModule(assembly.classifier.to(ranks.device), settings, plan, scaler).to(ranks.device)
    if saved is not None:
        module.restore(saved)

    order = Order(
        len(dataset.train.labels), settings.data.batch_size, settings.seed, settings.augment.repeats
    )
    accumulate = settings.trainer.accumulate_grad_batches
    training = TrainingShare(assembly.batches(dataset.train), order, ranks.rank, ranks.world, accumulate)
    validation = ValidationShare.of(assembly.batches(dataset.val), settings, ranks)
    workers, pin = loader_workers(settings, ranks), ranks.device.type == "cuda"
    return assembly, module, ImageData(training, validation, plan, lambda: module.step, workers, pin)


def _fit(
    assembly: Assembly,
    module: ViTModule,
    data: ImageData,
    ranks: Ranks,
    run: RunDirectory,
    signals: StopSignals,
) -> None:
    settings, plan, started = module.settings, module.plan, time.perf_counter()
    rehearsal = rehearse(module.classifier, data.training.first_images(module.step, 2), ranks.hardware.dtype)
    ranks.say(f"Attention: {settings.attention.title} {rehearsal.summary()}")
    ranks.say(
        f"Training: {plan.steps:,} steps of {settings.data.batch_size:,} images, seed {settings.seed}, "
        f"{ranks.hardware.summary()}" + (f"; resuming after step {module.step:,}" if module.step else "")
    )
    recorder = Recorder(module, data, ranks, run, rehearsal.unused)
    prober = Prober(module, data.training, ranks, run, rehearsal.tokens)
    callbacks: list[Callback] = [recorder, Checkpointer(recorder, signals, assembly.about())]
    with ExitStack() as stack:
        if ranks.is_main:
            run.update(attention=run.read()["attention"] | rehearsal.record())
            speed, bar = (
                Speedometer(recorder),
                stack.enter_context(progress("Training", plan.steps, module.step)),
            )
            callbacks += [prober, speed, Display(recorder, speed, bar)]
            prober.on_step_end(module.step)
        accumulate, has_unused = data.training.accumulate, bool(rehearsal.unused)
        trainer = build_trainer(ranks, callbacks, module.scaler, accumulate=accumulate, has_unused=has_unused)
        if plan.validates_at(module.step):  # the checkpoint came before its validation
            trainer.validate(module, datamodule=data, verbose=False)
        if module.step < plan.steps:
            trainer.fit(module, datamodule=data)

    if ranks.is_main:
        seconds, scores = time.perf_counter() - started, recorder.latest
        run.update(
            seconds=seconds,
            probe_seconds=prober.seconds,
            result={k: v for k, v in scores.items() if k.startswith("val/")},
        )
        say(f"Finished in {duration(seconds)}: {describe_scores(scores)}", "bold green")
        if module.unreadable:
            say(
                f"{len(module.unreadable):,} unreadable training image(s) were replaced; run.json names them."
            )
        say(f"Files: {run.path}")
