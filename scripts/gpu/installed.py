"""The steps that need more than torch: `vitmask train`, and the tests that are marked `gpu`."""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from gpu.machine import ON_GPU, ROOT, not_installed
from gpu.steps import Row
from gpu.training import COMPILER

_TRAINER = ("hydra", "lightning", "timm", "pydantic", "rich", "wandb")


def vitmask_train(name: str, *, compiled: bool = False, ranks: int = 1) -> Iterator[Row]:
    """A few steps on the bundled sample, through Lightning, with probes, validation and a checkpoint."""
    if missing := not_installed(*_TRAINER):
        yield _skipped(name, missing)
        return
    if ON_GPU and torch.cuda.device_count() < ranks:
        yield Row(name, "skipped", "There is only one GPU.")
        return
    overrides = {
        "attention": "masked_safe",
        "logger": "none",
        "model.depth": 2,
        "data.batch_size": 120 if ON_GPU else 12,
        "trainer.accelerator": "gpu" if ON_GPU else "cpu",
        "trainer.devices": ranks,
        "trainer.compile": COMPILER if compiled else "false",
        "trainer.max_steps": 40 if ON_GPU else 3,
        "trainer.limit_val_batches": 2,
    }
    with tempfile.TemporaryDirectory(prefix="vitmask-gpu-") as folder:
        run = Path(folder, "run")
        code, last_line = _python(
            "-m", "vitmask", "train", *(f"{k}={v}" for k, v in overrides.items()), f"hydra.run.dir={run}"
        )
        if code:
            yield Row(name, "FAIL", f"Exit code {code}: {last_line}")
            return
        record = json.loads((run / "run.json").read_text())
        metrics = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        losses = [row["train/loss"] for row in metrics if "train/loss" in row]
    detail = (
        f"{record['status']} with precision {record['precision']}, loss {losses[0]:.3f} to {losses[-1]:.3f}"
    )
    figures = {"losses": losses, "devices": record["devices"]}
    yield Row(name, "pass" if record["status"] == "finished" else "FAIL", detail, figures)


def files_with_gpu_tests() -> list[Path]:
    return [path for path in sorted(ROOT.glob("tests/*/test_*.py")) if "pytest.mark.gpu" in path.read_text()]


def gpu_tests(name: str, path: Path) -> Iterator[Row]:
    if missing := not_installed("pytest", *(() if path.parent.name == "attention" else _TRAINER)):
        yield _skipped(name, missing)
        return
    code, summary = _python(
        "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", "gpu", str(path)
    )
    yield Row(name, "FAIL" if code else "pass" if re.search(r"\d+ passed", summary) else "skipped", summary)


def _skipped(name: str, missing: list[str]) -> Row:
    return Row(name, "skipped", f"It needs {', '.join(missing)}: pip install '.[dev]'")


def _python(*arguments: str) -> tuple[int, str]:
    """Its exit code and last line. All of its output goes to the log as it comes, in case it hangs."""
    command, last = [sys.executable, "-u", *arguments], ""
    with subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            last = line.strip() or last
    return process.returncode, last[:300]
