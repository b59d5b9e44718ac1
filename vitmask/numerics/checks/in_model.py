"""`check_in_model`: check a backend at one model's own shapes, and with the options that it really passes."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor, nn

from vitmask.attention.adapter import Adapter
from vitmask.attention.call import Call
from vitmask.attention.context import Context
from vitmask.attention.registry import Attention
from vitmask.attention.swap import observing, track_tokens
from vitmask.errors import AttentionError
from vitmask.numerics.checks.cases import Cases
from vitmask.numerics.checks.harness import Harness, options_of
from vitmask.numerics.checks.report import CheckReport, Finding, Grade
from vitmask.numerics.checks.suite import OPTION_CHECKS, report_on, run_checks
from vitmask.numerics.precision import float64_device, without_tf32
from vitmask.numerics.probes import probe
from vitmask.numerics.runner import first_call

_NAME = "in the model"


def check_in_model(
    attention: Attention, model: nn.Module, forward: Callable[[], Tensor], *, strict: bool = False
) -> CheckReport:
    """`check_attention` for a backend that is put into a model. `forward` runs that on a few images."""
    device, sites = next(model.parameters()).device, attention.put_into(model)
    harness = Harness(attention.backend, device, attention.variant, attention.reference)
    seen: list[tuple[Context | None, Call]] = []

    def observe(site: str, backend: Adapter, call: Call) -> Tensor:
        if site in sites:
            seen.append((backend.context, call))
        return first_call(site, backend, call)

    track_tokens(model)
    try:
        with observing(model.train(), observe):
            forward()
    except AttentionError as error:
        return report_on(harness, [Finding(_NAME, Grade.FAIL, str(error))], strict)

    context, first = seen[0]
    assert context is not None
    harness.site = context.site
    with suppress(AttentionError):  # with no one grid, the harness makes one up
        harness.layout = context.prefix_tokens, context.grid
    options = {option for _, call in seen for option in options_of(call)}
    harness.left_out = dict.fromkeys(OPTION_CHECKS - options, "The model does not ask for that.")
    heads, (tokens, width) = first.query.shape[-3], first.key.shape[-2:]
    findings = run_checks(harness, Cases(float64_device(device), torch.float32, heads, width, tokens))

    shapes = " and ".join(dict.fromkeys(str(tuple(call.query.shape)) for _, call in seen))
    summary = f"{len(sites)} sites; query {shapes}; {', '.join(sorted(options)) or 'no options'}"
    has_failed = any(finding.grade == Grade.FAIL for finding in findings)
    problem = None if has_failed else _probed(model, forward, sites)
    return report_on(harness, [problem or Finding(_NAME, Grade.PASS, summary), *findings], strict)


def _probed(model: nn.Module, forward: Callable[[], Tensor], sites: list[str]) -> Finding | None:
    """The first problem that a probe finds at any site. The other checks took the first site's shape."""
    with without_tf32():
        measured = probe(model, forward, torch.float32)
    for site, found in measured.items():
        if site in sites and found["fault"]:
            return Finding(_NAME, Grade.FAIL, f"At {site}: {found['fault']}")
        if site in sites and (used := float(found["budget_used"] or 0)) > 1:
            detail = f"At {site}: Its {found['worst']} is {used:,.1f} times the rounding budget."
            return Finding(_NAME, Grade.WARN if found.get("is_rounding") else Grade.FAIL, detail)
    return None
