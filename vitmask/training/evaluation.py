"""One rank's part in `vitmask eval`."""

import csv
import io
import math
from contextlib import ExitStack
from pathlib import Path

import torch
from lightning.pytorch.utilities import move_data_to_device

from vitmask.atomic import atomic_write
from vitmask.attention.loading import load_backend
from vitmask.data.loader import BatchLoader
from vitmask.data.source import Split
from vitmask.models.weights import read_weights
from vitmask.numerics.probes import autocast_to
from vitmask.processes import StopSignals
from vitmask.runs.directory import RunDirectory
from vitmask.settings import Settings
from vitmask.terminal import progress, say
from vitmask.training.assembly import assemble, open_dataset
from vitmask.training.claim import new_record, reporting
from vitmask.training.classifier import Classifier, describe_scores, score_sums, scores_from
from vitmask.training.datamodule import ValidationShare, loader_workers, require_readable
from vitmask.training.diagnosis import failed_validation
from vitmask.training.ranks import Ranks
from vitmask.training.rehearsal import rehearse

Prediction = tuple[int, int, int, float]  # the image's index, its label, the top class and its probability


def evaluate(settings: Settings, path: Path, command: list[str], ranks: Ranks, signals: StopSignals) -> None:
    assert settings.model.weights is not None
    run = RunDirectory(ranks.from_main(path))
    with ExitStack() as stack:
        if ranks.is_main:
            stack.enter_context(run.locked())
        backend = load_backend(settings.attention.name, settings.attention.fn, settings.attention.arguments)
        dataset = open_dataset(settings, need_train=False)
        ranks.say(f"Data: {dataset.summary()}")
        assembly = assemble(
            settings, dataset, backend, read_weights(settings.model.weights, use_ema=settings.model.use_ema)
        )
        classifier = assembly.classifier.to(ranks.device).eval()
        ranks.say(f"Model: {assembly.summary()}")
        share = ValidationShare.of(assembly.batches(dataset.val), settings, ranks)
        rehearsal = rehearse(classifier, share.batches.for_evaluation(range(1)), ranks.hardware.dtype)
        ranks.say(f"Attention: {settings.attention.title} {rehearsal.summary()}, {ranks.hardware.summary()}")

        # In a training run's directory, only the predictions are added.
        owns_run = ranks.is_main and (not run.record_file.exists() or run.read().get("kind") == "eval")
        if owns_run:
            record = new_record("eval", settings, dataset, ranks, command) | {"attention": rehearsal.record()}
            record |= {"model": assembly.design, "preprocessing": assembly.about()["preprocessing"]}
            stack.enter_context(reporting(run, record, ranks, wandb=False))
            run.rewind(0)
        sums, predictions = _predict(classifier, share, ranks, loader_workers(settings, ranks))
        scores, by_rank = scores_from(ranks.gather(sums)), ranks.gather(predictions)
        if not math.isfinite(scores["val/loss"]):
            raise failed_validation(classifier, share, ranks, step=0)
        if owns_run:
            run.metrics.append([{"step": 0, **scores}])
            run.update(result=scores)
        if ranks.is_main:
            _write_predictions(run.predictions, dataset.val, sorted(row for rows in by_rank for row in rows))
            say(f"Scored: {describe_scores(scores)}", "bold green")
            say(f"Predictions: {run.predictions}")


@torch.no_grad()
def _predict(
    classifier: Classifier, share: ValidationShare, ranks: Ranks, workers: int
) -> tuple[list[float], list[Prediction]]:
    sums = torch.zeros(4, dtype=torch.float64, device=ranks.device)
    predictions: list[Prediction] = []
    loader = BatchLoader(share, range(len(share)), min(workers, len(share)), pin=ranks.device.type == "cuda")
    with ExitStack() as stack:
        update = stack.enter_context(progress("Scoring", len(share))) if ranks.is_main else lambda done: None
        for number, batch in enumerate(loader):
            require_readable(batch)
            batch = move_data_to_device(batch, ranks.device)
            with autocast_to(ranks.device, ranks.hardware.dtype):
                logits = classifier(batch)
            sums += score_sums(logits, batch.labels)
            columns = batch.labels, logits.argmax(1), logits.softmax(1).amax(1)
            # A filler has no index, and so gives no row.
            predictions += zip(share.indices(number), *(column.tolist() for column in columns), strict=False)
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
