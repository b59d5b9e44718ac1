"""Check a backend at one model's own shapes, and with the options that it really passes."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from vitmask.attention.adapter import Adapter
from vitmask.attention.call import Call
from vitmask.attention.context import Context
from vitmask.attention.registry import Attention
from vitmask.attention.swap import observing, track_tokens
from vitmask.errors import AttentionError
from vitmask.numerics.checks.cases import Cases
from vitmask.numerics.checks.harness import Harness, Layout, options_of
from vitmask.numerics.checks.report import CheckReport, Finding, Grade
from vitmask.numerics.checks.suite import OPTION_CHECKS, report_on, run_checks
from vitmask.numerics.differentiate import first_call
from vitmask.numerics.precision import without_tf32
from vitmask.numerics.probes import probe
from vitmask.numerics.subject import judging_device


@dataclass
class _Seen:
    """The calls that one training pass makes at the backend's sites."""

    sites: list[str]
    calls: list[tuple[Context | None, Call]] = field(default_factory=list)

    def __call__(self, site: str, backend: Adapter, call: Call) -> Tensor:
        if site in self.sites:
            self.calls.append((backend.context, call))
        return first_call(site, backend, call)


def check_in_model(
    attention: Attention, model: nn.Module, forward: Callable[[], Tensor], *, strict: bool = False
) -> CheckReport:
    """As `check_attention`, for a model that the backend is put into. `forward` runs it on a few images."""
    device, seen = next(model.parameters()).device, _Seen(attention.put_into(model))
    track_tokens(model)
    harness = Harness(attention.backend, device, variant=attention.variant, reference=attention.reference)
    try:
        with observing(model.train(), seen):
            forward()
    except AttentionError as error:
        return report_on(harness, [Finding("in the model", Grade.FAIL, str(error))], device, strict)

    context, call = seen.calls[0]
    assert context is not None
    harness.site = context.site
    with suppress(AttentionError):  # with no one grid, the harness makes one up
        harness.layout = Layout(context.prefix_tokens, context.grid)
    passed = {option for _, other in seen.calls for option in options_of(other)}
    harness.left_out = dict.fromkeys(set(OPTION_CHECKS) - passed, "The model does not ask for that.")
    heads, (tokens, width) = call.query.shape[-3], call.key.shape[-2:]
    findings = run_checks(harness, Cases(judging_device(device), torch.float32, heads, width, tokens))

    shapes = dict.fromkeys(str(tuple(other.query.shape)) for _, other in seen.calls)
    options = ", ".join(sorted(passed)) or "no options"
    summary = Finding(
        "in the model", Grade.PASS, f"{len(seen.sites)} sites; query {' and '.join(shapes)}; {options}"
    )
    if not any(finding.grade == Grade.FAIL for finding in findings):
        summary = _on_real_activations(model, forward, seen.sites) or summary
    return report_on(harness, [summary, *findings], device, strict)


def _on_real_activations(model: nn.Module, forward: Callable[[], Tensor], sites: list[str]) -> Finding | None:
    """Every site has its own index and perhaps its own shape, and the other checks took the first."""
    with without_tf32():
        measured = probe(model, forward, torch.float32)
    for site, found in measured.items():
        used = float(found["budget_used"] or 0)
        problem = f"Its {found['worst']} is {used:,.1f} times the rounding budget." if used > 1 else None
        if site in sites and (found.get("fault") or problem):
            is_precision = found.get("is_rounding", True) and not found.get("fault") and found["finite"]
            return Finding(
                "in the model",
                Grade.WARN if is_precision else Grade.FAIL,
                f"At {site}: {found.get('fault') or problem}",
            )
    return None
