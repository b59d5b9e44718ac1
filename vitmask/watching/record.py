"""The run.json of a watched run, and which rank writes it."""

import json
import os
import platform
import sys
import uuid
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from vitmask.errors import ConfigError
from vitmask.runs.directory import Record


def rank_and_world() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def new_record(model: nn.Module, name: str, seed: int, config: Mapping[str, Any]) -> Record:
    if taken := {"seed", "attention"} & config.keys():
        raise ConfigError(
            f"watch's config cannot hold `{taken.pop()}`. Give name= and seed= to watch itself."
        )
    device = next(model.parameters()).device
    return {
        "status": "running",
        "kind": "watch",
        "id": uuid.uuid4().hex[:12],
        "backend": name,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": ["python", *sys.orig_argv[1:]],
        "config": json.loads(json.dumps(dict(config), default=str))
        | {"seed": seed, "attention": {"name": "custom", "label": name}},
        "versions": {"python": platform.python_version(), "torch": str(torch.__version__)},
        "devices": {
            "type": device.type,
            "name": torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine(),
            "per_node": rank_and_world()[1],
            "nodes": 1,
        },
        "precision": "32",
        "data": {},
        "model": {"name": type(model).__name__},
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "steps": 0,
    }
