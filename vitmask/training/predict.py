"""`vitmask predict`: the likeliest classes of the user's images."""

import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import torch

from vitmask.data.classes import readable_names
from vitmask.data.factory import open_images
from vitmask.distributed.cluster import RankAddress
from vitmask.distributed.devices import find_hardware
from vitmask.distributed.ranks import Ranks
from vitmask.errors import WeightsError
from vitmask.models.weights import read_weights
from vitmask.settings import DataSettings
from vitmask.training.job import Job
from vitmask.training.setup import load_backend, set_up

Guess = tuple[str, float]  # a class, and its probability


@torch.no_grad()
def predict(job: Job, files: list[Path], top: int) -> Iterator[list[Guess]]:
    """For each file, its `top` likeliest classes. What it says of the model goes to stderr."""
    settings = job.settings
    assert settings.model.weights is not None
    weights = read_weights(settings.model.weights, use_ema=settings.model.use_ema)
    if not weights.outputs:
        raise WeightsError(f"{weights.source} has no classifier. Fine-tune it with `vitmask train` first.")
    if "_target_" in weights.design and not settings.data.image_size:  # only a library's design has the size
        sized = DataSettings.parse(settings.data.plain() | {"image_size": weights.preprocessing["size"]})
        job = replace(job, settings=settings.model_copy(update={"data": sized}))
    attention = load_backend(settings)
    dataset = open_images(files, weights.outputs, settings.data, weights.preprocessing.get("white_level"))
    with redirect_stdout(sys.stderr):
        setup = set_up(
            job, Ranks(find_hardware(settings.trainer, None), RankAddress()), attention, dataset, weights
        )
    data, names = setup.data, readable_names(weights.classes, weights.outputs)
    for number in range(len(data.validation)):
        images, _ = data.on_device(data.validation[number])
        if not (logits := setup.module(images)).isfinite().all():
            raise WeightsError(
                f"{weights.source} gives logits that are not finite. `vitmask eval` says where."
            )
        likeliest = logits.softmax(1).topk(min(top, len(names)))
        for outputs, shares in zip(likeliest.indices.tolist(), likeliest.values.tolist(), strict=True):
            yield [(names[output], share) for output, share in zip(outputs, shares, strict=True)]
