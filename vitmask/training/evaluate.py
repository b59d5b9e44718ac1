"""`vitmask eval`: score weights on the validation images, as a whole, by image and by class."""

import csv
import io
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from vitmask.atomic import atomic_write
from vitmask.data.dataset import Split
from vitmask.distributed.ranks import Ranks
from vitmask.distributed.signals import StopSignals
from vitmask.errors import ConfigError, RunError
from vitmask.models.weights import read_weights
from vitmask.numerics.precision import autocast_to
from vitmask.recording.recorder import Recorder
from vitmask.recording.replay import digest_of
from vitmask.runs.directory import Record, RunDirectory
from vitmask.runs.resuming import recipe_of
from vitmask.settings.keys import differing_keys
from vitmask.terminal import progress, say, some_of
from vitmask.training.datamodule import ImageDataModule
from vitmask.training.dry_run import dry_run
from vitmask.training.job import Job
from vitmask.training.loop import validation_replays
from vitmask.training.module import ViTClassifier
from vitmask.training.scores import describe_scores, score_sums, scores_from
from vitmask.training.setup import load_inputs, set_up

Prediction = tuple[int, int, int, float]  # the image's index, its label, the top class and its probability


def evaluate(job: Job, ranks: Ranks, signals: StopSignals) -> None:
    """Run one rank's part of an evaluation."""
    settings, run = job.settings, RunDirectory(ranks.from_main(job.path))
    assert settings.model.weights is not None
    if settings.trainer.limit_val_batches == 0:
        raise ConfigError("trainer.limit_val_batches=0 leaves nothing to score. Leave it out.")
    if settings.callbacks or settings.logger.lightning_loggers():
        ranks.warn("`vitmask eval` runs no callbacks or loggers. Its scores are in metrics.jsonl.")
    with ExitStack() as stack:
        if ranks.is_main:
            stack.enter_context(run.locked())
        weights = read_weights(settings.model.weights, use_ema=settings.model.use_ema)
        attention, dataset = load_inputs(job, weights.held_out)
        setup = set_up(job, ranks, attention, dataset, weights)
        module, data = setup.module, setup.data
        images, _ = data.on_device(data.validation.batches.for_evaluation(range(1)))
        dry = dry_run(setup, images, ranks.hardware.dtype)
        ranks.say(f"Attention: {settings.attention.title} {dry.summary()}, {ranks.hardware.summary()}")

        record = job.record(dataset, ranks.hardware.precision) | job.code_fingerprints() | setup.record()
        record |= {"weights_digest": digest_of(weights.state.values()), "flops": dry.flops}
        record["attention"] |= dry.record()
        if scores := ranks.from_main(_earlier_scores(run, record) if ranks.is_main else None):
            ranks.say(
                f"{run.path} has this evaluation already: {describe_scores(scores)}{dataset.score_note()}"
            )
            return
        recorder = Recorder(run, record, ranks.device, ranks.rank, ranks.world, ranks.hardware.nodes)
        if ranks.is_main and run.record_file.exists() and run.read()["kind"] != "eval":
            recorder.writes = False  # in a training run's directory, only the predictions are added
        stack.enter_context(recorder.running(ranks.first_failure))
        if recorder.writes:
            run.rewind(0)
        stack.callback(data.teardown, "validate")
        sums, predictions = _predict(module, data, ranks)
        scores, by_rank = scores_from(ranks.gather(sums)), ranks.gather(predictions)
        if not math.isfinite(scores["val/loss"]):
            replays = validation_replays(module, data, ranks.hardware.dtype)
            raise recorder.diagnose("validation loss", 0, replays, ranks.gather)
        recorder.log([{"step": 0, **scores}])
        if ranks.is_main:
            predictions, by_class = sorted(row for rows in by_rank for row in rows), run.path / "classes.csv"
            _write_predictions(run.predictions, dataset.val, predictions)
            _write_classes(by_class, dataset.classes, setup.head.indices, predictions)
            say(f"Scored: {describe_scores(scores)}{dataset.score_note()}", "bold green")
            say(f"Predictions: {run.predictions}")
            say(f"Each class's accuracy: {by_class}")


def _earlier_scores(run: RunDirectory, record: Record) -> dict[str, float] | None:
    """The scores of this very evaluation, if the directory has them. Raises if it holds another one."""
    earlier = run.read() if run.record_file.exists() else {}
    is_evaluation, has_predictions = earlier.get("kind") == "eval", run.predictions.exists()
    scores = earlier["result"] if is_evaluation else None
    changes = differing_keys(_identity(earlier), _identity(record)) if is_evaluation else []
    if (scores or has_predictions) and (changes or not is_evaluation):
        which = f", which differs in {some_of(changes)}" if changes else f", in {run.predictions.name}"
        raise RunError(f"{run.path} holds an earlier evaluation{which}. Choose another hydra.run.dir.")
    return scores if has_predictions and earlier["status"] == "finished" else None


def _identity(record: Record) -> dict[str, Any]:
    """All that decides an evaluation's scores."""
    return recipe_of(record["config"]) | {
        "the weights": record["weights_digest"],
        "the images": record["data"]["fingerprint"].get("val"),
        "the code": (record["attention"]["fingerprint"], record["model_source"]),
    }


@torch.no_grad()
def _predict(
    module: ViTClassifier, data: ImageDataModule, ranks: Ranks
) -> tuple[list[float], list[Prediction]]:
    sums = torch.zeros(4, dtype=torch.float64)  # on the host, since MPS has no float64
    predictions: list[Prediction] = []
    with progress("Scoring", len(data.validation), shown=ranks.is_main) as update:
        for number, batch in enumerate(data.val_dataloader()):
            images, labels = data.on_device(data.on_before_batch_transfer(batch, 0))
            with autocast_to(ranks.device, ranks.hardware.dtype):
                logits = module(images)
            sums += score_sums(logits, labels).cpu()
            columns = (column.tolist() for column in (labels, logits.argmax(1), logits.softmax(1).amax(1)))
            # A filler has no index, and so gives no row.
            predictions += zip(data.validation.indices(number), *columns, strict=False)
            update(number + 1)
    return sums.tolist(), predictions


def _write_predictions(path: Path, split: Split, predictions: list[Prediction]) -> None:
    rows = (
        (_as_text(split.name(index), "./"), label, prediction, f"{confidence:.6f}")  # the same path
        for index, label, prediction, confidence in predictions
    )
    _write_csv(path, ["file", "label", "prediction", "confidence"], rows)


def _write_classes(path: Path, classes: list[str], labels: list[int], predictions: list[Prediction]) -> None:
    """Top-1 in per cent for each class. It is left empty for one with no validation image."""
    seen = Counter(label for _, label, _, _ in predictions)
    hits = Counter(label for _, label, prediction, _ in predictions if label == prediction)
    rows = (
        (_as_text(name, "'"), n, seen[n], hits[n], f"{100 * hits[n] / seen[n]:.4f}" if seen[n] else "")
        for name, n in zip(classes, labels, strict=True)
    )
    _write_csv(path, ["class", "label", "images", "correct", "accuracy"], rows)


def _as_text(name: str, prefix: str) -> str:
    """The name, with the prefix if a spreadsheet might run it, as it would one that starts with = or -."""
    return name if name[:1].isalnum() else prefix + name


def _write_csv(path: Path, header: list[str], rows: Iterable[Sequence[object]]) -> None:
    csv.writer(text := io.StringIO()).writerows([header, *rows])
    with atomic_write(path) as file:
        file.write(text.getvalue().encode(errors="surrogateescape"))
