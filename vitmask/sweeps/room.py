"""Whether a sweep's jobs go side by side when `sweep.parallel` does not say: only where nothing is at risk.

The jobs then share the cores that one of them would have taken. A small model keeps several cores busy far
better as one job on each.
"""

import json
import math
import sys
from contextlib import suppress
from dataclasses import replace

import psutil
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from vitmask.distributed.resources import Slot, cores_of_rank, find_slots, memory_limit
from vitmask.errors import ConfigError, RunError
from vitmask.models import hugging_face
from vitmask.models.build import example_model
from vitmask.settings import Settings
from vitmask.sweeps.jobs import Job

_PROCESS_BYTES = 10**9  # the libraries, the W&B mirror and the probes
_WEIGHT_COPIES = 6  # with the gradients, the optimiser's two moments, the average and a checkpoint
_ACTIVATION_COPIES = 2  # with their gradients, and what the allocator keeps
_USABLE_MEMORY = 0.7  # the rest is for the images that jobs keep decoded


def safe_slots(jobs: list[Job]) -> list[Slot]:
    """The slots for these jobs, or none if they are to run in turn."""
    settings = []
    for job in jobs:
        with suppress(ConfigError):  # that job reports it
            settings.append(Settings.parse(job.config))
    threads = min(torch.get_num_threads(), cores_of_rank(1))
    if sys.platform != "linux" or min(threads, len(settings)) < 2 or not all(map(_can_share, settings)):
        return []
    by_size = {json.dumps([s.model.plain(), s.data.plain(), s.input.plain()]): s for s in settings}
    memory = _USABLE_MEMORY * min(psutil.virtual_memory().available, memory_limit())
    count = min(threads, int(memory / max(map(job_bytes, by_size.values()))))
    slots = find_slots([each.trainer for each in settings], max(1, count))
    share = min(slots[0].threads, threads // len(slots))
    if len(slots) < 2 or any(_threads_so_far(job) > share for job in jobs):
        return []
    return [replace(slot, threads=share) for slot in slots]


def job_bytes(settings: Settings) -> float:
    """The most memory that a job needs, by what a pass keeps for the backward one. Infinite if unknown."""
    kept, threads = list[Tensor](), torch.get_num_threads()
    torch.set_num_threads(1)  # once OpenMP has started a thread, the jobs that are forked from here hang
    try:
        with torch.device("meta"), saved_tensors_hooks(kept.append, lambda packed: packed):
            model, run_two_images = example_model(settings, torch.device("meta"), _refuse_code)
            run_two_images()
    except Exception:  # a model that needs values to run, or a mistake, which its job reports
        return math.inf
    finally:
        torch.set_num_threads(threads)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    storages = {tensor.untyped_storage() for tensor in kept}
    storages -= {parameter.untyped_storage() for parameter in model.parameters()}
    activations = sum(storage.nbytes() for storage in storages) / 2 * settings.data.batch_size
    return _PROCESS_BYTES + _WEIGHT_COPIES * weights + _ACTIVATION_COPIES * activations


def _can_share(settings: Settings) -> bool:
    """Not on a GPU, which may be someone else's, nor against the clock, nor with what cannot be sized."""
    trainer, model = settings.trainer, settings.model
    on_cpu = trainer.accelerator == "cpu" or (trainer.accelerator == "auto" and not torch.cuda.device_count())
    is_fetched = model.weights or ":" in model.name or model.name.startswith(hugging_face.PREFIX)
    is_foreign = is_fetched or model.target or settings.data.target
    return on_cpu and trainer.devices in (None, 1) and not (trainer.max_time or is_foreign)


def _refuse_code(*target: object, **arguments: object) -> None:
    raise ConfigError("The user's own code runs only in its job.")


def _threads_so_far(job: Job) -> int:
    """Those of a job that was stopped. With fewer it would go on to other bits."""
    with suppress(RunError, OSError, KeyError):
        if (record := job.directory.read())["status"] != "finished":
            return record["devices"]["threads"]
    return 0
