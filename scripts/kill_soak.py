"""Kill two-rank runs at random moments, resume each, and compare its bits with an unbroken run's."""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

# It saves at every step, so that many kills land inside a save.
RECIPE = """
    logger=none trainer.accelerator=cpu trainer.devices=2 trainer.accumulate_grad_batches=2
    trainer.max_steps=60 trainer.val_check_interval=20 checkpoint.every_n_steps=1
    data.batch_size=24 data.workers=1 augment=standard model.drop_path_rate=0.1
    optim.ema_decay=0.9 optim.warmup_steps=10
"""


def start(directory: Path) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "vitmask", "train", *RECIPE.split(), f"hydra.run.dir={directory}"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True)


def seconds_after_starting(job: subprocess.Popen[bytes], directory: Path, limit: float | None) -> float:
    """Wait until the run has been under way for `limit` seconds, or has ended."""
    while job.poll() is None and not (directory / "run.json").exists():
        time.sleep(0.005)
    started = time.monotonic()
    while job.poll() is None and (limit is None or time.monotonic() - started < limit):
        time.sleep(0.001)
    return time.monotonic() - started


def result(directory: Path) -> list[bytes]:
    saved = torch.load(directory / "checkpoints" / "last.ckpt", weights_only=True)
    tensors = [*saved["state_dict"].values(), *saved["state_dict_ema"].values()]
    return [(directory / "metrics.jsonl").read_bytes(), *(tensor.numpy().tobytes() for tensor in tensors)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, verdicts = random.Random(args.seed), list[bool]()
    with tempfile.TemporaryDirectory() as folder:
        unbroken = Path(folder) / "unbroken"
        duration = seconds_after_starting(start(unbroken), unbroken, None)
        while len(verdicts) < args.kills:
            directory = Path(tempfile.mkdtemp(dir=folder))
            moment = seconds_after_starting(job := start(directory), directory, rng.uniform(0, duration))
            if job.poll() is not None:
                continue
            signum = rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])
            os.killpg(job.pid, signum)
            job.wait()
            saving = " during a save" if any(directory.glob("checkpoints/.*.partial")) else ""
            verdicts.append(start(directory).wait() == 0 and result(directory) == result(unbroken))
            print(
                f"{signum.name} at {moment:4.1f} s{saving}: {'same bits' if verdicts[-1] else 'DIFFERENT'}",
                flush=True,
            )
    print(f"{sum(verdicts)} of {len(verdicts)} resumed to the same bits")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
