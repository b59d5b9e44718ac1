"""The first content of run.json: what is about to run, and on what."""

import os
import platform
import uuid
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version

import torch

from vitmask.data.sources.dataset import Dataset
from vitmask.distributed.ranks import Ranks
from vitmask.fingerprint import file_digest, fingerprint, is_installed
from vitmask.runs.directory import Record
from vitmask.settings import Settings
from vitmask.settings.attention import own_code
from vitmask.training.job import Job


def new_record(job: Job, dataset: Dataset, ranks: Ranks) -> Record:
    hardware, on_gpu = ranks.hardware, ranks.device.type == "cuda"
    versions = {"python": platform.python_version(), "cuda": torch.version.cuda if on_gpu else None}
    for package in ("vitmask", "torch", "torchvision", "timm", "lightning", "pillow"):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    splits = dataset.splits().items()
    return {
        "status": "running",
        "kind": job.kind,
        "id": _id_from_wandb_agent() or uuid.uuid4().hex[:12],
        "backend": job.settings.attention.title,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": job.command,
        "directory": str(job.path.absolute()),
        "cwd": os.getcwd(),
        "config": job.settings.plain(),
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


def code_fingerprints(settings: Settings) -> Record:
    """Those of the user's attention and model, by which a resume and a comparison recognise them."""
    own, fn, model = own_code(settings.attention.plain()), settings.attention.fn, settings.model.target
    attention = "+".join(fingerprint(address, f"attention.{key}") for key, address in own.items())
    return {
        "attention": {"fingerprint": attention or None, "source": fn and file_digest(fn, "attention.fn")},
        "model_source": None
        if not model or is_installed(model, "model._target_")
        else fingerprint(model, "model._target_"),
    }


def _id_from_wandb_agent() -> str | None:
    """`wandb agent` has made the run already, and its sweep reads the result from that one."""
    return os.environ.get("WANDB_RUN_ID") if "WANDB_SWEEP_ID" in os.environ else None
