"""`check_attention`: grade an attention function, property by property."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from vitmask.attention.adapter import name_of
from vitmask.attention.call import Backend
from vitmask.attention.context import Site
from vitmask.errors import AttentionError, WrongKernelError
from vitmask.numerics.checks import arithmetics, formula, hazards, invariants
from vitmask.numerics.checks.cases import Case, Cases
from vitmask.numerics.checks.formula import Check, Outcome, agrees, describe, outcome_of
from vitmask.numerics.checks.harness import Harness
from vitmask.numerics.checks.report import CheckReport, Finding, Grade
from vitmask.numerics.differentiate import run_seeded
from vitmask.numerics.precision import HALF, isolated
from vitmask.numerics.subject import judging_device
from vitmask.targets import place_of

_OVERFLOW = "The exponential overflows or underflows: subtract each row's maximum from its scores first."

_MAX_HEADS = 64
_UNCHECKED = (
    "Without a reference, the formula itself is unchecked: this shows only that it agrees with itself. To "
    "check the formula, give a plain implementation of it as attention.reference=FILE:NAME, or reference=."
)
OPTION_CHECKS = (
    "other shapes",
    "scale argument",
    "boolean masks",
    "float masks",
    "is_causal",
    "enable_gqa",
    "dropout_p",
)

_COMPARISONS: dict[str, Check] = {
    "gradients": lambda fn, cases: _ordinary(fn, cases, "gradients"),
    "other shapes": lambda fn, cases: agrees(fn, cases.other_shapes(), optional=True),
    "extreme scores": lambda fn, cases: agrees(
        fn, cases.extreme_scores(), if_not_finite=_OVERFLOW, only_warn=cases.brief and cases.dtype in HALF
    ),
    "scale argument": lambda fn, cases: agrees(fn, cases.scales()),
    "boolean masks": lambda fn, cases: _masked(fn, cases, cases.boolean_masks()),
    "float masks": lambda fn, cases: _masked(fn, cases, cases.float_masks()),
    "is_causal": lambda fn, cases: agrees(fn, cases.causal()),
    "enable_gqa": lambda fn, cases: agrees(fn, cases.grouped_heads(), optional=True),
    "dropout_p": lambda fn, cases: formula.dropout(fn, cases, rounds=fn.rounds),
    "very negative bias": hazards.very_negative_bias,
}
_SOFTMAX_ONLY = ("dropout_p", "very negative bias", "float64")
_INVARIANTS: dict[str, Check] = {
    "repeatable": invariants.repeatable,
    "inputs left alone": invariants.inputs_untouched,
    "backward agrees with forward": invariants.backward_matches_forward,
    "masked keys have no influence": invariants.masked_keys_have_no_influence,
    "images do not mix": invariants.images_do_not_mix,
}
_HAZARDS: dict[str, Check] = {
    "fully masked rows": hazards.fully_masked_rows,
    "NaN in padding": hazards.nan_in_padding,
    "real NaN shows": hazards.real_nan_shows,
    "mask reused in place": hazards.mask_changed_after_forward,
}
_ARITHMETICS = {  # the dtype, and whether autocast is on
    "float64": (torch.float64, False),
    "bfloat16": (torch.bfloat16, False),
    "float16": (torch.float16, False),
    "bfloat16 autocast": (torch.bfloat16, True),
    "float16 autocast": (torch.float16, True),
}


def check_attention(
    fn: Backend,
    *,
    device: torch.device | str | None = None,
    variant: bool = False,
    strict: bool = False,
    reference: Backend | None = None,
    site: Site | None = None,
) -> CheckReport:
    """Compare a backend's outputs and gradients with float64, and try it on inputs that ruin runs.

    Args:
        fn: A function that is called like torch's SDPA, a module, or a class that is built from a `Site`.
        device: Where it runs; by default the GPU if there is one.
        variant: It is meant to differ from softmax attention. Without a reference, it is then compared
            with itself in float64, and its backward pass with finite differences.
        strict: A warning also clears the report's `ok`.
        reference: A plain implementation that defines what is right, in place of softmax attention.
        site: Check at these heads and this head width only.
    """
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    harness = Harness(fn, device, variant=variant, reference=reference, site=site)
    cases = Cases(judging_device(device), torch.float32, *((site.heads, site.head_dim) if site else ()))
    return report_on(harness, run_checks(harness, cases), device, strict)


def report_on(harness: Harness, findings: list[Finding], device: torch.device, strict: bool) -> CheckReport:
    hint, yardstick = "", "float64"
    if harness.reference is not None:
        yardstick = f"{name_of(harness.reference)} in float64"
    elif harness.variant:
        hint, yardstick = _UNCHECKED, "itself in float64"
    elif any(finding.name == "output" and finding.grade == Grade.FAIL for finding in findings):
        hint = "If it is meant to differ from softmax attention, pass variant=true."
    return CheckReport(harness.name, str(device), tuple(findings), strict, hint, yardstick)


def run_checks(harness: Harness, cases: Cases) -> list[Finding]:
    try:
        with isolated(harness.device), warnings.catch_warnings(action="ignore"):
            shapes = list(_shapes_to_try(harness, cases))
            for cases in shapes:
                dtypes = (torch.float32, *HALF, torch.float64)
                if usable := [dtype for dtype in dtypes if not _error(harness, cases.anew(dtype))]:
                    return _findings(harness, cases.anew(usable[0]), torch.float64 in usable)
            error = _error(harness, shapes[0])
    except WrongKernelError as wrong:
        return [Finding("runs", Grade.FAIL, str(wrong))]
    assert error is not None
    if isinstance(error, AttentionError) and harness.shared is None:  # the class cannot be built or called
        raise error
    shape = tuple(shapes[0].call().query.shape)
    return [Finding("runs", Grade.FAIL, f"On inputs of shape {shape}{place_of(error)}: {describe(error)}")]


def _shapes_to_try(harness: Harness, cases: Cases) -> Iterator[Cases]:
    """An instance with parameters fits one shape, which is among their sizes. A class may refuse some."""
    parameters = harness.shared.parameters() if harness.shared else {}
    if cases.heads or not parameters:
        yield cases
        if harness.shared is None and not cases.heads:
            yield replace(cases, heads=4, width=64)
        return
    sizes = sorted({size for parameter in parameters.values() for size in parameter.shape}, reverse=True)
    for heads in (3, *(size for size in sizes if size <= _MAX_HEADS)):
        for width in dict.fromkeys((32, *sizes, *(size // heads for size in sizes if size % heads == 0))):
            yield replace(cases, heads=heads, width=width)


def _error(harness: Harness, cases: Cases) -> Exception | None:
    """Why the backend cannot run at this shape and dtype at all, if it cannot."""
    try:
        run_seeded(harness, cases.call())
    except WrongKernelError:
        raise
    except Exception as error:
        return error
    return None


def _findings(harness: Harness, cases: Cases, has_float64: bool) -> list[Finding]:
    findings: list[Finding] = []
    causes: dict[str, str] = {}  # each failure's cause, and the check that showed it first

    def grade(
        name: str, check: Check, dtype: torch.dtype = cases.dtype, on_crash: Grade = Grade.FAIL
    ) -> Grade:
        if name in harness.left_out:
            result, detail = Grade.SKIPPED, harness.left_out[name]
        else:
            result, detail = outcome_of(check, harness, cases.anew(dtype), on_crash)
        if result == Grade.FAIL:
            if name in OPTION_CHECKS:  # later checks go on without the option, so that it hides nothing
                harness.left_out[name] = f"It needs `{name}` to pass."
            if (first := causes.setdefault(_cause_in(detail), name)) != name:
                result, detail = Grade.SKIPPED, f"It fails for the same reason as `{first}`."
        elif result == Grade.WARN and (first := causes.setdefault(detail, name)) != name:
            detail = f"As in `{first}`."
        findings.append(Finding(name, result, detail))
        return result

    if harness.variant and harness.reference is None:
        findings.append(
            Finding("softmax formula", Grade.SKIPPED, "It is meant to differ, and has no reference.")
        )
        grade("softmax axis", formula.softmax_axis)
    basics = [grade("output", lambda fn, cases: _ordinary(fn, cases, "output"))]
    if basics[0] == Grade.UNSUPPORTED:
        findings[-1] = Finding(
            "runs", Grade.FAIL, f"No ordinary input can be compared: {findings[-1].detail}"
        )
    harness.rounds = basics[0] == Grade.WARN
    for name, check in _COMPARISONS.items():
        # A wrong output or gradient would fail every later comparison too, and bury the cause.
        if {Grade.FAIL, Grade.UNSUPPORTED} & set(basics[:2]):
            findings.append(Finding("other comparisons", Grade.SKIPPED, "They need the above to pass."))
            break
        if not (harness.variant and name in _SOFTMAX_ONLY):
            basics.append(grade(name, check))
    for name, check in _INVARIANTS.items():
        if check is not invariants.backward_matches_forward:
            grade(name, check)
        elif basics[1:2] == [Grade.FAIL]:
            findings.append(Finding(name, Grade.SKIPPED, "It needs `gradients` to pass."))
        else:
            grade(name, check, torch.float64 if has_float64 else cases.dtype)
    for name, check in _HAZARDS.items():
        grade(name, check, on_crash=Grade.WARN)
    if {Grade.FAIL, Grade.UNSUPPORTED} & set(basics[:2]):
        return findings

    # Each other arithmetic repeats all that has passed, so its row shows only what is new there.
    passed = {finding.name for finding in findings if finding.grade == Grade.PASS}
    passed -= {"gradients", "backward agrees with forward"}
    checks = {
        name: check for name, check in (_COMPARISONS | _INVARIANTS | _HAZARDS).items() if name in passed
    }
    for name, (dtype, autocast) in _ARITHMETICS.items():
        if not (harness.variant and name in _SOFTMAX_ONLY):
            grade(
                name, partial(arithmetics.repeated, checks=checks, hazards=_HAZARDS, autocast=autocast), dtype
            )
    if not harness.variant and not _error(harness, cases.anew(torch.bfloat16)):
        grade("shared offsets", hazards.shared_offsets, torch.bfloat16, on_crash=Grade.UNSUPPORTED)
    return findings


def _masked(backend: Harness, cases: Cases, masked: list[Case]) -> Outcome:
    fill = "A fill value such as -1e9 overflows float16: use -inf." if cases.dtype == torch.float16 else ""
    return agrees(backend, masked, if_not_finite=fill, if_crashed=fill)


def _ordinary(backend: Harness, cases: Cases, parts: str) -> Outcome:
    """With no reference, nothing says that a variant has a result at every shape, as top-k has not."""
    return agrees(backend, cases.ordinary(), parts=parts, optional=backend.variant and not backend.reference)


def _cause_in(detail: str) -> str:
    """A failure's first sentence or its error, less the case and the numbers in which it showed."""
    return re.sub(r"^With .*?: (?=\w+: )|\d+", "", detail.partition(". With ")[0])
