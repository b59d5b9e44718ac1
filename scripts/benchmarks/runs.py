"""Start `vitmask` as a user does, and read the speed that it logs."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

CHECKOUT = Path(__file__).resolve().parents[2]


def vitmask(*arguments: object, checkout: Path = CHECKOUT) -> float:
    """The seconds that the command took."""
    env = os.environ | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    command, started = [sys.executable, "-m", "vitmask", *map(str, arguments)], time.perf_counter()
    result = subprocess.run(command, cwd=checkout, env=env, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stdout + result.stderr)
    return time.perf_counter() - started


def rows_of(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def training_seconds(directory: Path, batch_size: int) -> float:
    """Steps, loading, logging and probes; not start-up, checkpoints or validation."""
    rows = rows_of(directory / "speed.jsonl")
    starts = [0, *(row["step"] for row in rows[:-1])]
    return sum(
        (row["step"] - start) * batch_size / row["speed/images_per_second"]
        for start, row in zip(starts, rows, strict=True)
    )
