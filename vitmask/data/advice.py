"""What would speed up a run that waits for its batches."""

import math

from vitmask.data.batches import Batches
from vitmask.data.memory import KeptSplit, usual_shape

_WORTH_SHRINKING = 1.25  # times the short side that evaluation scales an image to


def loading_advice(
    waiting: float, workers: int, cores: int, batches: Batches, *, on_cpu: bool, from_files: bool
) -> str:
    """The remedies for a run that spends the share `waiting` of its time waiting, or "" if there is none."""
    transform, remedies = batches.transform, []
    needed = max(workers + 1, math.ceil(max(workers, waiting) / max(1 - waiting, 0.01)))
    if not on_cpu and needed >= cores:
        remedies.append(f"give each rank {needed + 1} cores for {needed} workers (srun --cpus-per-task)")
    elif workers < cores - 1:  # on a CPU, more would only take the model's last core
        remedies.append(f"set data.workers={min(needed, cores - 1)}")
    if transform.augment.rand_augment and not (transform.augment.on_device or transform.patching or on_cpu):
        remedies.append("set augment.on_device=true, so that the device carries out RandAugment")
    if not from_files:
        remedies.append("make your Dataset's __getitem__ faster")
    else:
        side = round(max(transform.preprocessing.size) / transform.preprocessing.crop_pct)
        if min(usual_shape(batches.split)[:2]) > _WORTH_SHRINKING * side:
            remedies.append(f"shrink the images once with `vitmask pack --short-side {side}`")
        if not isinstance(batches.split, KeptSplit):
            remedies.append("copy the images to a local disk, if they are not on one")
    if not remedies:
        return ""
    return "\n  - ".join(
        [f"A rank has {workers} loader worker(s) and {cores} core(s). What would help:", *remedies]
    )
