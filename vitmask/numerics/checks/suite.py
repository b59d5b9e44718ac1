"""`check_attention`: grade an attention function, property by property."""

import warnings
from collections.abc import Callable

import torch

from vitmask.attention.adapter import Adapter
from vitmask.attention.call import Backend
from vitmask.numerics.checks import formula, hazards, invariants
from vitmask.numerics.checks.cases import Cases
from vitmask.numerics.checks.formula import REFUSALS, Outcome, agrees, describe
from vitmask.numerics.checks.report import CheckReport, Finding, Grade
from vitmask.numerics.precision import HALF, isolated

Check = Callable[[Adapter, Cases], Outcome]

_OVERFLOW = "The exponential overflows or underflows: subtract each row's maximum from its scores first."

_SOFTMAX: dict[str, Check] = {
    "gradients": lambda fn, cases: agrees(fn, cases.ordinary(), parts="gradients"),
    "other shapes": lambda fn, cases: agrees(fn, cases.other_shapes(), optional=True),
    "extreme scores": lambda fn, cases: agrees(fn, cases.extreme_scores(), if_not_finite=_OVERFLOW),
    "scale argument": lambda fn, cases: agrees(fn, cases.scales()),
    "boolean masks": lambda fn, cases: agrees(fn, cases.boolean_masks()),
    "float masks": lambda fn, cases: agrees(fn, cases.float_masks()),
    "is_causal": lambda fn, cases: agrees(fn, cases.causal()),
    "enable_gqa": lambda fn, cases: agrees(fn, cases.grouped_heads(), optional=True),
    "dropout_p": formula.dropout,
    "float64": lambda fn, cases: agrees(fn, Cases(cases.device, torch.float64).ordinary()[:4], optional=True),
    "bfloat16": lambda fn, cases: formula.half_precision(fn, Cases(cases.device, torch.bfloat16)),
    "float16": lambda fn, cases: formula.half_precision(fn, Cases(cases.device, torch.float16)),
    "very negative bias": hazards.very_negative_bias,
}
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


def check_attention(
    fn: Backend, *, device: torch.device | str | None = None, variant: bool = False, strict: bool = False
) -> CheckReport:
    """Compare a function that is called like torch's SDPA with float64, outputs and gradients.

    Args:
        fn: The attention function.
        device: Where it runs; by default the GPU if there is one.
        variant: It is meant to differ from softmax attention, so check only what must hold for any attention.
        strict: A warning also clears the report's `ok`.
    """
    backend = Adapter(fn)
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    with isolated(device), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        findings = _findings(backend, device, variant)
    differs = findings[0].name == "output" and findings[0].grade == Grade.FAIL
    hint = "If it is meant to differ from softmax attention, pass variant=true." if differs else ""
    return CheckReport(backend.name, str(device), tuple(findings), strict, hint)


def _findings(backend: Adapter, device: torch.device, variant: bool) -> list[Finding]:
    def grade(name: str, check: Check, dtype: torch.dtype, on_crash: Grade = Grade.FAIL) -> Finding:
        torch.manual_seed(0)
        try:
            return Finding(name, *check(backend, Cases(device, dtype)))
        except Exception as error:
            return Finding(
                name, Grade.UNSUPPORTED if isinstance(error, REFUSALS) else on_crash, describe(error)
            )

    problems = {
        dtype: _why_not(backend, Cases(device, dtype)) for dtype in (torch.float32, *HALF, torch.float64)
    }
    usable = [dtype for dtype, problem in problems.items() if problem is None]
    if not usable:
        return [Finding("runs", Grade.FAIL, f"On inputs of shape (2, 3, 24, 32): {problems[torch.float32]}")]
    dtype, widest = usable[0], torch.float64 if torch.float64 in usable else usable[0]

    if variant:
        findings = [Finding("softmax formula", Grade.SKIPPED, "It is meant to differ.")]
    else:
        findings = [grade("output", lambda fn, cases: agrees(fn, cases.ordinary(), parts="output"), dtype)]
        if findings[0].grade == Grade.UNSUPPORTED:
            findings = [Finding("runs", Grade.FAIL, f"It refuses every ordinary input: {findings[0].detail}")]
        for name, check in _SOFTMAX.items():
            # A wrong output or gradient would fail every later comparison too, and bury the cause.
            if any(finding.grade == Grade.FAIL for finding in findings[:2]):
                findings.append(Finding("other comparisons", Grade.SKIPPED, "They need the above to pass."))
                break
            findings.append(grade(name, check, dtype))
    for name, check in _INVARIANTS.items():
        findings.append(grade(name, check, widest if check is invariants.backward_matches_forward else dtype))
    return findings + [grade(name, check, dtype, Grade.WARN) for name, check in _HAZARDS.items()]


def _why_not(backend: Adapter, cases: Cases) -> str | None:
    """Why the function cannot run in this dtype at all, if it cannot."""
    try:
        invariants.run_seeded(backend, cases.call())
    except Exception as error:
        return describe(error)
    return None
