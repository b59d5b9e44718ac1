"""The steps of `make gpu` that judge results: `check_attention`, the probes, short runs, and tests."""

import json
import math
import os
import re
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock
from zlib import crc32

import torch
import torch.distributed as dist
import torch.nn.functional as F
from benchmarks.measuring import CHECKOUT, DEVICE, DTYPES, ON_GPU, rows_of
from torch import nn

from gpu.model import BACKENDS, HEAD_WIDTH, HEADS, IMAGE, WIDTH, ViT, half_precision, model_and_batch
from gpu.steps import Row, in_brief, worst
from vitmask import Site, check_attention
from vitmask.attention.backends.masked_safe import dispatch
from vitmask.attention.registry import Attention
from vitmask.numerics import Grade
from vitmask.numerics.checks.report import CheckReport
from vitmask.numerics.checks.suite import check_in_model
from vitmask.numerics.probes import probe

_COMPILER = "inductor" if ON_GPU else "eager"  # on a CPU, inductor would take longer than all the rest
_STEPS = 10 if ON_GPU else 3
_SAME_CURVE = 0.1  # of the fall in the loss


def check(backend: str) -> Iterator[Row]:
    """`vitmask check` in the ViT, and so only with the options that a plain ViT asks for."""
    model, images = ViT().to(DEVICE), torch.randn(2, 3, IMAGE, IMAGE, device=DEVICE)
    attention = Attention(BACKENDS[backend], sites=None, variant=False, reference=None)
    yield _graded(backend, check_in_model(attention, model, lambda: model(images)))


def check_every_option(backend: str) -> Iterator[Row]:
    """`check_attention` at one head width, since each width compiles the kernels anew."""
    site = Site(name="attention", index=0, count=1, heads=HEADS, head_dim=HEAD_WIDTH, dim=WIDTH)
    yield _graded(backend, check_attention(BACKENDS[backend], device=DEVICE, site=site))


def _graded(backend: str, report: CheckReport) -> Row:
    failed, warned = report.graded(Grade.FAIL), report.graded(Grade.WARN)
    parts = [", ".join(f"{len(found)} {grade}" for grade in Grade if (found := report.graded(grade)))]
    parts += [f"{finding.name}: {finding.detail[:200]}" for finding in failed]
    parts += [f"warns of {', '.join(finding.name for finding in warned)}"] if warned else []
    figures = {"findings": [asdict(finding) for finding in report.findings]}
    is_faulty = failed or (warned and backend == "masked_safe")  # whose guarantees leave no hazard
    return Row("FAIL" if is_faulty else "warn" if warned else "pass", "; ".join(parts), figures)


def compile_for_check(part: int, parts: int) -> Iterator[Row]:
    """Compile a share of the 150 or so Triton kernels of every option. The portable one does the rest."""

    def in_this_part(kernel: Any, case: object, test: Any = dispatch.self_test) -> str | None:
        return test(kernel, case) if crc32(repr(case).encode()) % parts == part else "it is another part's"

    with mock.patch.object(dispatch, "self_test", in_this_part):
        yield from check_every_option("masked_safe")


def probes(backend: str) -> Iterator[Row]:
    """The probes on the ViT, with its real gradient as in a run, in float32, bf16 and fp16."""
    model, images, labels = model_and_batch(backend, DEVICE)
    loss = partial(F.cross_entropy, target=labels[:2])
    verdicts, figures = {}, {}
    for name, dtype in DTYPES.items():
        try:
            figures[name] = probe(model, lambda: model(images[:2]), dtype, loss=loss)
            verdicts[name] = judged(list(figures[name].values()))
        except Exception as error:
            traceback.print_exc()
            verdicts[name] = "FAIL", in_brief(error)
    detail = "; ".join(f"{name} {text}" for name, (_, text) in verdicts.items())
    yield Row(worst(status for status, _ in verdicts.values()), detail, figures)


def judged(sites: list[dict[str, Any]]) -> tuple[str, str]:
    """A status, and the largest share of the rounding budget that a site used."""
    if not sites or not all(site["finite"] for site in sites):
        return "FAIL", "is not finite"
    if faults := [site["fault"] for site in sites if site.get("fault")]:
        return "FAIL", faults[0]
    used = max(site["budget_used"] for site in sites)
    if beyond := [site for site in sites if not site.get("float32_budget_used", 0) <= 1]:
        status = "warn" if all(site.get("float32_is_rounding") for site in beyond) else "FAIL"
        return status, f"{used:.2f}, and {beyond[0]['float32_budget_used']:.3g} in float32"
    kernel = f" ({sites[0]['kernel']})" if "kernel" in sites[0] else ""
    return "warn" if used > 1 or any(site.get("lost") for site in sites) else "pass", f"{used:.2f}{kernel}"


def train(backend: str, compiled: bool = False, ranks: int = 1) -> Iterator[Row]:
    """A plain loop on one batch. Its loss must fall, and compiled or on ranks, follow the plain run's."""
    found = _losses(backend, compiled) if ranks == 1 else _losses_on_ranks(backend, compiled, ranks)
    is_right = all(map(math.isfinite, found)) and found[-1] < found[0]
    detail, figures = f"{half_precision()} loss {found[0]:.3f} to {found[-1]:.3f}", {"losses": found}
    if compiled or ranks > 1:
        figures["plain"] = plain = _losses(backend, compiled=False)
        gap = max(abs(ours - theirs) for ours, theirs in zip(found, plain, strict=True))
        is_right = is_right and gap <= _SAME_CURVE * (plain[0] - plain[-1])
        detail += f", within {gap:.1e} of the plain run{f' (compiler: {_COMPILER})' if compiled else ''}"
    yield Row("pass" if is_right else "FAIL", detail, figures)


def _losses(backend: str, compiled: bool, rank: int = 0, ranks: int = 1) -> list[float]:
    device, dtype = torch.device("cuda", rank) if ON_GPU else DEVICE, DTYPES[half_precision()]
    model, images, labels = model_and_batch(backend, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4 if ON_GPU else 1e-3)
    scaler = torch.amp.GradScaler(device.type, init_scale=1024.0, enabled=dtype == torch.float16)
    if ranks > 1:
        model = nn.parallel.DistributedDataParallel(model, device_ids=[rank] if ON_GPU else None)
    forward = torch.compile(model, backend=_COMPILER) if compiled else model
    losses = []
    for _ in range(_STEPS):
        with torch.autocast(device.type, dtype):
            loss = F.cross_entropy(forward(images[rank::ranks]), labels[rank::ranks])
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.detach() / ranks)
    curve = torch.stack(losses)
    if ranks > 1:
        dist.all_reduce(curve)
    return curve.tolist()


def _losses_on_ranks(backend: str, compiled: bool, ranks: int) -> list[float]:
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ[variable] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory(prefix="vitmask-gpu-") as folder:
        arguments = backend, compiled, ranks, Path(folder)
        torch.multiprocessing.start_processes(
            _rank, arguments, ranks, start_method="spawn" if ON_GPU else "fork"
        )
        return json.loads(Path(folder, "losses.json").read_text())


def _rank(rank: int, backend: str, compiled: bool, ranks: int, folder: Path) -> None:
    if ON_GPU:
        torch.cuda.set_device(rank)
    store = dist.FileStore(str(folder / "store"), ranks)
    dist.init_process_group("nccl" if ON_GPU else "gloo", store=store, rank=rank, world_size=ranks)
    losses = _losses(backend, compiled, rank, ranks)
    if rank == 0:
        (folder / "losses.json").write_text(json.dumps(losses))
    dist.destroy_process_group()


def vitmask_train(backend: str, compiled: bool = False, ranks: int = 1) -> Iterator[Row]:
    """The real command on the bundled sample, with loader workers, probes, validation and a checkpoint."""
    compiler = _COMPILER if compiled else "false"
    with tempfile.TemporaryDirectory(prefix="vitmask-gpu-") as folder:
        run = Path(folder, "run")
        overrides = f"attention={backend}", f"trainer.devices={ranks}", f"trainer.compile={compiler}"
        _vitmask_train(*overrides, f"hydra.run.dir={run}")
        record = json.loads((run / "run.json").read_text())
        losses = [row["train/loss"] for row in rows_of(run / "metrics.jsonl") if "train/loss" in row]
        sites = [site for row in rows_of(run / "probes.jsonl") for site in row["sites"].values()]
    status, probed = judged(sites)
    is_slow = ON_GPU and backend == "masked_safe" and record["attention"]["kernel"] != "triton"
    yield Row(
        "FAIL" if record["status"] != "finished" else worst([status, "warn" if is_slow else "pass"]),
        f"precision {record['precision']}, loss {losses[0]:.3f} to {losses[-1]:.3f}; probes {probed}",
        {"losses": losses, "devices": record["devices"], "probes": sites},
    )


def vitmask_sweep() -> Iterator[Row]:
    """Both backends as one sweep, side by side where the GPUs allow. Neither may be called a bug."""
    with tempfile.TemporaryDirectory(prefix="vitmask-gpu-") as folder:
        _vitmask_train("-m", "attention=sdpa,masked_safe", "sweep.parallel=auto", f"hydra.sweep.dir={folder}")
        arms = json.loads(Path(folder, "comparison.json").read_text())["backends"]
    answers = {name: arm["answer"] for name, arm in arms.items()}
    detail = ", ".join(f"{name}: {answer}" for name, answer in answers.items())
    yield Row("FAIL" if "bug" in answers.values() else "pass", detail, answers)


def _vitmask_train(*arguments: str) -> None:
    """A few steps. On a GPU, they are of two blocks of ViT-S/16, in the half precision that it has."""
    overrides = ["logger=none", "model.depth=2", "data.workers=2", "trainer.limit_val_batches=2"]
    if ON_GPU:
        precision = "bf16-mixed" if half_precision() == "bf16" else "16-mixed"
        overrides += ["model=vit_small", f"data.image_size={IMAGE}", f"trainer.precision={precision}"]
    overrides += [
        f"trainer.accelerator={'gpu' if ON_GPU else 'cpu'}",
        f"data.batch_size={64 if ON_GPU else 12}",
        f"trainer.max_steps={60 if ON_GPU else 3}",
        f"optim.warmup_steps={10 if ON_GPU else 1}",
    ]
    code, last_line = _python("-m", "vitmask", "train", *arguments, *overrides)
    if code:
        raise RuntimeError(f"Exit code {code}: {last_line}")


def gpu_tests(path: Path) -> Iterator[Row]:
    code, summary = _python("-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", "gpu", path)
    yield Row("FAIL" if code else "pass" if re.search(r"\d+ passed", summary) else "skipped", summary)


def _python(*arguments: str | Path) -> tuple[int, str]:
    """Run Python, for its exit code and last line. Its output goes to the log at once, in case it hangs."""
    command, last = [sys.executable, "-u", *arguments], ""
    with subprocess.Popen(
        command, cwd=CHECKOUT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            last = line.strip() or last
    return process.returncode, last[:300]
