"""Take a run directory: decide between a new run, a resumed one and a refusal, and record how it ends."""

import os
import platform
import shlex
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from vitmask.data.source import Dataset
from vitmask.errors import Interrupted, RunError
from vitmask.runs.directory import Record, RunDirectory
from vitmask.runs.mirror import Mirror
from vitmask.runs.recipe import differing_keys, recipe_of
from vitmask.settings import Settings
from vitmask.terminal import say
from vitmask.training.ranks import Ranks

_ELSEWHERE = "Undo that to continue it, or give the new run another hydra.run.dir."


def new_record(kind: str, settings: Settings, dataset: Dataset, ranks: Ranks, command: list[str]) -> Record:
    hardware, on_gpu = ranks.hardware, ranks.device.type == "cuda"
    versions = {"python": platform.python_version(), "cuda": torch.version.cuda if on_gpu else None}
    for package in ("vitmask", "torch", "torchvision", "timm", "lightning", "pillow"):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    splits = dataset.splits().items()
    return {
        "status": "running",
        "kind": kind,
        "id": uuid.uuid4().hex[:12],
        "backend": settings.attention.title,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": command,
        "cwd": os.getcwd(),
        "config": settings.plain(),
        "versions": versions,
        "devices": {
            "type": ranks.device.type,
            "name": torch.cuda.get_device_name(ranks.device) if on_gpu else platform.machine(),
            "per_node": hardware.per_node,
            "nodes": hardware.nodes,
            "threads": torch.get_num_threads(),
        },
        "precision": hardware.precision,
        "data": {
            "layout": dataset.layout,
            "classes": len(dataset.classes),
            "images": {name: len(split.labels) for name, split in splits},
            "fingerprint": {name: split.fingerprint() for name, split in splits},
        },
    }


def earlier_run(run: RunDirectory, record: Record) -> Record | None:
    """The run in this directory that `record` continues, if there is one."""
    has_work = run.checkpoint.exists() or (run.metrics.path.exists() and run.metrics.path.stat().st_size > 0)
    if not run.record_file.exists():
        if has_work:
            raise RunError(f"{run.path} holds results but no run.json. Choose another hydra.run.dir.")
        return None
    earlier = run.read()
    if not has_work:  # it stopped before its first step, so there is nothing to lose
        return None
    if earlier.get("kind") == "eval":
        raise RunError(f"{run.path} holds an evaluation. Choose another hydra.run.dir.")
    old, new = recipe_of(earlier["config"]), recipe_of(record["config"])
    changes = [f"{key} was {old.get(key)} and is now {new.get(key)}" for key in differing_keys(old, new)]
    for split, title in (("train", "training"), ("val", "validation")):
        before, after = (
            f"{r['data']['images'][split]:,} images, {r['data']['fingerprint'][split]}"
            for r in (earlier, record)
        )
        # A validation image that stopped the run has to be mended, and nothing was scored with it yet.
        if before != after and (split == "train" or any("val/loss" in row for row in run.metrics.read())):
            changes.append(f"the {title} data was ({before}) and is now ({after})")
    if (
        run.checkpoint.exists()
        and not changes
        and earlier["attention"]["source"] != record["attention"]["source"]
    ):
        changes.append(f"the code of {record['config']['attention']['fn']} has changed")
    if changes:
        raise RunError("\n  ".join([f"{run.path} holds a different run:", *changes]) + f"\n{_ELSEWHERE}")
    return earlier


@contextmanager
def reporting(run: RunDirectory, record: Record, ranks: Ranks, *, wandb: bool) -> Iterator[None]:
    """On the main rank: mark the run as running, and then with however the block ends."""
    run.write(record)
    mirror = Mirror(run) if wandb else None
    ending: dict[str, Any] = {"status": "finished"}
    exit_code = 0
    try:
        yield
    except Interrupted as stop:
        ending, exit_code = {"status": "interrupted"}, stop.exit_code
        say(
            f"Stopped. To go on: vitmask resume {shlex.quote(str(run.path))}"
            if record["kind"] == "train"
            else "Stopped."
        )
        raise
    except BaseException as error:
        failure = ranks.first_failure(error)
        ending, exit_code = (
            {"status": "failed", "error": failure.message, "non_finite": failure.non_finite},
            1,
        )
        raise
    finally:
        try:
            with suppress(*([OSError] if exit_code else [])):  # a full disk must not hide the first error
                run.update(**ending)
        finally:
            if mirror is not None:
                mirror.close(exit_code)
