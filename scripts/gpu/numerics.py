"""`check_attention` and the probes, for one backend in float32, bf16 and fp16."""

import traceback
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any
from unittest import mock
from zlib import crc32

import torch
from benchmarks.measuring import DEVICE

from gpu.backends import BACKENDS, HEAD_WIDTH, HEADS, WIDTH, model_and_batch
from gpu.machine import DTYPES
from gpu.steps import Row, in_brief, worst
from vitmask import Site, check_attention
from vitmask.attention.backends.masked_safe.dispatch import choose
from vitmask.attention.backends.masked_safe.interface import KernelCall
from vitmask.attention.backends.masked_safe.trial import Variant
from vitmask.numerics import Grade
from vitmask.numerics.probes import probe


def check(backend: str) -> Iterator[Row]:
    """At one head width, since each width compiles the kernels anew."""
    site = Site(name="attention", index=0, count=1, heads=HEADS, head_dim=HEAD_WIDTH, dim=WIDTH)
    report = check_attention(BACKENDS[backend], device=DEVICE, site=site)
    failed, warned = report.graded(Grade.FAIL), report.graded(Grade.WARN)
    parts = [", ".join(f"{len(found)} {grade}" for grade in Grade if (found := report.graded(grade)))]
    parts += [f"{finding.name}: {finding.detail[:200]}" for finding in failed]
    parts += [f"warns of {', '.join(finding.name for finding in warned)}"] if warned else []
    figures = {"findings": [asdict(finding) for finding in report.findings]}
    is_faulty = failed or (warned and backend == "masked_safe")  # whose guarantees leave no hazard
    yield Row(
        f"check {backend}", "FAIL" if is_faulty else "warn" if warned else "pass", "; ".join(parts), figures
    )


def compile_for_check(part: int, parts: int) -> Iterator[Row]:
    """`check` meets some 150 Triton kernels. This compiles a share, and the portable one does the rest."""
    example = torch.empty(1, 1, 1, HEAD_WIDTH, device=DEVICE)
    call = KernelCall(example, example, example, None, None, 0.0, False, 1.0, False)

    def refusal(call: KernelCall) -> str | None:
        return "it is another part's" if crc32(repr(Variant.of(call)).encode()) % parts != part else None

    with mock.patch.object(choose(call, run_trial=False).kernel, "refusal", refusal):
        yield from check("masked_safe")


def probes(backend: str) -> Iterator[Row]:
    model, images, _ = model_and_batch(backend, DEVICE)
    verdicts, figures = {}, {}
    for name, dtype in DTYPES.items():
        try:
            figures[name] = probe(model, lambda: model(images[:2]), dtype)
            verdicts[name] = judged(list(figures[name].values()))
        except Exception as error:
            traceback.print_exc()
            verdicts[name] = "FAIL", in_brief(error)
    detail = "; ".join(f"{name} {text}" for name, (_, text) in verdicts.items())
    yield Row(f"probes {backend}", worst(status for status, _ in verdicts.values()), detail, figures)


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
