"""One rank's part in `vitmask eval`."""

import csv
import io
import math
from contextlib import ExitStack
from pathlib import Path

import torch

from vitmask.atomic import atomic_write
from vitmask.data.sources.dataset import Split
from vitmask.distributed.ranks import Ranks
from vitmask.distributed.signals import StopSignals
from vitmask.errors import ConfigError
from vitmask.models.weights import read_weights
from vitmask.numerics.precision import autocast_to
from vitmask.runs.directory import RunDirectory
from vitmask.runs.status import running
from vitmask.terminal import progress, say
from vitmask.training.datamodule import ImageDataModule
from vitmask.training.diagnosis import failed_validation
from vitmask.training.dry_run import dry_run
from vitmask.training.job import Job
from vitmask.training.metrics import describe_scores, score_sums, scores_from
from vitmask.training.module import ViTClassifier
from vitmask.training.record import new_record
from vitmask.training.setup import load_inputs, set_up

Prediction = tuple[int, int, int, float]  # the image's index, its label, the top class and its probability


def evaluate(job: Job, ranks: Ranks, signals: StopSignals) -> None:
    settings, run = job.settings, RunDirectory(ranks.from_main(job.path))
    assert settings.model.weights is not None
    if settings.trainer.limit_val_batches == 0:
        raise ConfigError("trainer.limit_val_batches=0 leaves nothing to score. Leave it out.")
    if settings.callbacks or settings.logger.lightning_loggers():
        ranks.warn("`vitmask eval` runs no callbacks or loggers. Its scores are in metrics.jsonl.")
    with ExitStack() as stack:
        if ranks.is_main:
            stack.enter_context(run.locked())
        attention, dataset = load_inputs(job)
        weights = read_weights(settings.model.weights, use_ema=settings.model.use_ema)
        setup = set_up(job, ranks, attention, dataset, weights)
        data = setup.data
        module = ViTClassifier(setup.model, mask_queries=settings.input.mask_queries).to(ranks.device).eval()
        images, _ = data.on_device(data.validation.batches.for_evaluation(range(1)))
        trial = dry_run(module, images, setup, ranks.hardware.dtype)
        ranks.say(f"Attention: {settings.attention.title} {trial.summary()}, {ranks.hardware.summary()}")

        # In a training run's directory, only the predictions are added.
        owns_run = ranks.is_main and (not run.record_file.exists() or run.read().get("kind") == "eval")
        if owns_run:
            record = new_record(job, dataset, ranks) | setup.record() | {"attention": trial.record()}
            stack.enter_context(running(run, record, ranks.first_failure, wandb=False))
            run.rewind(0)
        stack.callback(data.teardown, "validate")
        sums, predictions = _predict(module, data, ranks)
        scores, by_rank = scores_from(ranks.gather(sums)), ranks.gather(predictions)
        if not math.isfinite(scores["val/loss"]):
            raise failed_validation(module, data, ranks, step=0)
        if owns_run:
            run.metrics.append([{"step": 0, **scores}])
            run.update(result=scores)
        if ranks.is_main:
            _write_predictions(run.predictions, dataset.val, sorted(row for rows in by_rank for row in rows))
            say(f"Scored: {describe_scores(scores)}", "bold green")
            say(f"Predictions: {run.predictions}")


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
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["file", "label", "prediction", "confidence"])
    for index, label, prediction, confidence in predictions:
        name = split.name(index)
        # A spreadsheet would run a name that starts with = or the like. With ./ it is the same path.
        writer.writerow([name if name[0].isalnum() else f"./{name}", label, prediction, f"{confidence:.6f}"])
    with atomic_write(path) as file:
        file.write(text.getvalue().encode(errors="surrogateescape"))
