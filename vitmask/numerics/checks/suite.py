"""`check_attention` and `check_in_model`: which checks run on a backend, and in what order."""

import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn

from vitmask.attention.adapter import Adapter, is_class, is_whole_module
from vitmask.attention.call import Backend, Call
from vitmask.attention.context import Context, Site
from vitmask.attention.observing import observing
from vitmask.attention.registry import Attention
from vitmask.attention.swap import set_progress, track_tokens
from vitmask.errors import AttentionError, WrongKernelError
from vitmask.numerics.checks import properties
from vitmask.numerics.checks.cases import Case, Cases
from vitmask.numerics.checks.harness import STEP, STEPS, Check, Harness, Outcome, crash, options_of, title_of
from vitmask.numerics.checks.properties import agrees
from vitmask.numerics.checks.report import CheckReport, Finding, Grade
from vitmask.numerics.judge import Parts
from vitmask.numerics.precision import HALF, dtype_name, float64_device, without_side_effects, without_tf32
from vitmask.numerics.probes import probe
from vitmask.numerics.runner import first_call
from vitmask.targets import place_of

_MAX_HEADS = 64
_USUAL_MODULE = Site("attn", 1, 4, heads=12, head_dim=8, dim=96)  # 12 heads can be grouped in most ways
_IN_MODEL = "in the model"
_OVERFLOW = "The exponential overflows or underflows: subtract each row's maximum from its scores first."
_UNCHECKED = (
    "Without a reference, the formula itself is unchecked: this shows only that it agrees with itself. To "
    "check the formula, give a plain implementation of it as attention.reference=FILE:NAME, or reference=."
)

_COMPARISONS: dict[str, Check] = {
    "other shapes": lambda fn, cases: agrees(fn, cases.other_shapes(), optional=True),
    "extreme scores": lambda fn, cases: agrees(
        fn, cases.extreme_scores(), if_not_finite=_OVERFLOW, only_warn=cases.brief and cases.dtype in HALF
    ),
    "scale argument": lambda fn, cases: agrees(fn, cases.scales()),
    "boolean masks": lambda fn, cases: _masked(fn, cases, cases.boolean_masks()),
    "float masks": lambda fn, cases: _masked(fn, cases, cases.float_masks()),
    "is_causal": lambda fn, cases: agrees(fn, cases.causal()),
    "enable_gqa": lambda fn, cases: agrees(fn, cases.grouped_heads(), optional=True),
    "dropout_p": properties.dropout,
    "very negative bias": properties.very_negative_bias,
}
_OPTION_CHECKS = _COMPARISONS.keys() - {"extreme scores", "very negative bias"}
_SOFTMAX_ONLY = ("dropout_p", "very negative bias", "float64")
# A whole module makes its own queries and keys, and is given only tokens and a mask.
_SDPA_ONLY = {"softmax axis", *_COMPARISONS} - {"boolean masks", "float masks"}
_BACKWARD = "backward agrees with forward"
_INVARIANTS: dict[str, Check] = {
    "repeatable": properties.repeatable,
    "inputs left alone": properties.inputs_untouched,
    _BACKWARD: properties.backward_matches_forward,
    "masked keys have no influence": properties.masked_keys_have_no_influence,
    "images do not mix": properties.images_do_not_mix,
}
_HAZARDS: dict[str, Check] = {
    "fully masked rows": properties.fully_masked_rows,
    "NaN in padding": properties.nan_in_padding,
    "real NaN shows": properties.real_nan_shows,
    "mask reused in place": properties.mask_changed_after_forward,
}
_ARITHMETICS = [(torch.float64, False), *((dtype, autocast) for autocast in (False, True) for dtype in HALF)]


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
        site: Check at this site's heads and head width only. The sites before it run first.
    """
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if site is None and is_class(fn) and is_whole_module(fn):
        site = _USUAL_MODULE
    harness = Harness(fn, device, variant, reference, site)
    shape = () if site is None else (1, site.dim) if harness.is_whole_module else (site.heads, site.head_dim)
    cases = Cases(float64_device(device), torch.float32, *shape)
    return _report(harness, _run_checks(harness, cases), strict)


def check_in_model(
    attention: Attention, model: nn.Module, forward: Callable[[], Tensor], *, strict: bool = False
) -> CheckReport:
    """`check_attention` for a backend that is put into a model. `forward` runs that on a few images."""
    device, sites = next(model.parameters()).device, attention.put_into(model)
    harness = Harness(attention.backend, device, attention.variant, attention.reference)
    seen: list[tuple[Context, Call]] = []

    def observe(site: str, backend: Adapter, call: Call) -> Tensor:
        if site in sites and backend.context is not None:
            seen.append((backend.context, call))
        return first_call(site, backend, call)

    track_tokens(model)
    set_progress(model, STEP, STEPS)
    try:
        with observing(model.train(), observe):
            forward()
    except AttentionError as error:
        return _report(harness, [Finding(_IN_MODEL, Grade.FAIL, str(error))], strict)

    # The second site, if it is like the first, is the first that can read `context.shared`.
    (context, first), *later = seen
    harness.site, harness.earlier = context.site, []
    if context.shared and later and later[0][1].value.shape == first.value.shape:
        harness.site, harness.earlier = later[0][0].site, [context.site]
    with suppress(AttentionError):  # with no one grid, the harness makes one up
        harness.layout = context.prefix_tokens, context.grid
    options = {option for _, call in seen for option in options_of(call)}
    harness.left_out = dict.fromkeys(_OPTION_CHECKS - options, "The model does not ask for that.")
    heads, (tokens, width) = first.query.shape[-3], first.key.shape[-2:]
    findings = _run_checks(harness, Cases(float64_device(device), torch.float32, heads, width, tokens))

    given, axes = ("input", (0, 2, 3)) if harness.is_whole_module else ("query", range(first.query.ndim))
    shapes = " and ".join(
        dict.fromkeys(str(tuple(call.query.shape[axis] for axis in axes)) for _, call in seen)
    )
    summary = f"{len(sites)} sites; {given} {shapes}; {', '.join(sorted(options)) or 'no options'}"
    has_failed = any(finding.grade == Grade.FAIL for finding in findings)
    problem = None if has_failed else _probed(model, forward, sites)
    return _report(harness, [problem or Finding(_IN_MODEL, Grade.PASS, summary), *findings], strict)


def _probed(model: nn.Module, forward: Callable[[], Tensor], sites: list[str]) -> Finding | None:
    """The first problem that a probe finds at any site. The other checks took one site's shape."""
    with without_tf32():  # a `loss` turns gradients on, so that shared tensors ask for theirs
        measured = probe(model, forward, torch.float32, loss=lambda output: None)
    for site, found in measured.items():
        if site.partition("#")[0] not in sites:
            continue
        if found["fault"]:
            return Finding(_IN_MODEL, Grade.FAIL, f"At {site}: {found['fault']}")
        if (used := float(found["budget_used"] or 0)) > 1:
            detail = f"At {site}: Its {found['worst']} is {used:,.1f} times the rounding budget."
            return Finding(_IN_MODEL, Grade.WARN if found.get("is_rounding") else Grade.FAIL, detail)
    return None


def _report(harness: Harness, findings: list[Finding], strict: bool) -> CheckReport:
    hint, yardstick = "", "float64"
    if harness.reference is not None:
        yardstick = f"{title_of(harness.reference)} in float64"
    elif harness.variant:
        hint, yardstick = _UNCHECKED, "itself in float64"
    elif any(finding.name == "output" and finding.grade == Grade.FAIL for finding in findings):
        hint = "If it is meant to differ from softmax attention, pass variant=true."
    return CheckReport(harness.name, str(harness.device), tuple(findings), strict, hint, yardstick)


def _run_checks(harness: Harness, cases: Cases) -> list[Finding]:
    """Every check's finding, at the first shape and dtype in which the backend runs."""
    try:
        with without_side_effects(harness.device), without_tf32(), warnings.catch_warnings(action="ignore"):
            shapes = list(_shapes_to_try(harness, cases))
            for cases in shapes:
                dtypes = (torch.float32, *HALF, torch.float64)
                if usable := [dtype for dtype in dtypes if not _error(harness, cases.in_dtype(dtype))]:
                    return _findings(harness, cases.in_dtype(usable[0]), usable)
            error = _error(harness, shapes[0])
    except WrongKernelError as wrong:
        return [Finding("runs", Grade.FAIL, str(wrong))]
    assert error is not None
    if isinstance(error, AttentionError) and harness.instance is None:  # the class cannot be built or called
        raise error
    where = f"On inputs of shape {tuple(shapes[0].call().query.shape)}{place_of(error)}"
    return [Finding("runs", Grade.FAIL, f"{where}: {crash(error).detail}")]


def _findings(harness: Harness, cases: Cases, usable: list[torch.dtype]) -> list[Finding]:
    table, widest = _Table(harness, cases), torch.float64 if torch.float64 in usable else cases.dtype
    if harness.yardstick == "itself":
        table.skip("softmax formula", "It is meant to differ, and has no reference.")
        table.check("softmax axis", properties.softmax_axis)

    # A wrong output or gradient would fail every later comparison too, and bury the cause.
    basics = [table.check("output", partial(_ordinary, parts="output"))]
    harness.rounds = basics[0] == Grade.WARN
    if basics[0] == Grade.UNSUPPORTED:
        refusal = table.findings.pop().detail
        table.findings.append(Finding("runs", Grade.FAIL, f"No ordinary input can be compared: {refusal}"))
    elif basics[0] != Grade.FAIL:
        basics.append(table.check("gradients", partial(_ordinary, parts="gradients")))
    if is_sound := not {Grade.FAIL, Grade.UNSUPPORTED} & set(basics):
        for name, check in _COMPARISONS.items():
            table.check(name, check)
    else:
        table.skip("other comparisons", "They need the above to pass.")

    for name, check in _INVARIANTS.items():
        if name == _BACKWARD and basics[1:] == [Grade.FAIL]:
            table.skip(name, "It needs `gradients` to pass.")
        else:
            table.check(name, check, widest if name == _BACKWARD else None)
    if is_sound and harness.earlier and harness.runner(cases.call()).context is not None:
        table.check("first site", partial(_at_first_site, widest=widest))
    for name, check in _HAZARDS.items():
        table.check(name, check, on_crash=Grade.WARN)
    if not is_sound:
        return table.findings

    # Each other arithmetic repeats all that has passed, so its row shows only what is new there.
    passed = {finding.name for finding in table.findings if finding.grade == Grade.PASS} - {_BACKWARD}
    for dtype, autocast in _ARITHMETICS:
        name = dtype_name(dtype) + " autocast" * autocast
        table.check(name, partial(_in_arithmetic, names=passed, autocast=autocast), dtype)
    if not harness.variant and torch.bfloat16 in usable:
        table.check("shared offsets", properties.shared_offsets, torch.bfloat16, on_crash=Grade.UNSUPPORTED)
    return table.findings


class _Table:
    """The findings so far, in which each cause is reported once."""

    def __init__(self, harness: Harness, cases: Cases) -> None:
        self.harness, self.cases = harness, cases
        self.findings: list[Finding] = []
        self._first_shown: dict[Hashable, str] = {}  # each reason, and the check that showed it first

    def skip(self, name: str, why: str) -> Grade:
        self.findings.append(Finding(name, Grade.SKIPPED, why))
        return Grade.SKIPPED

    def check(
        self, name: str, check: Check, dtype: torch.dtype | None = None, on_crash: Grade = Grade.FAIL
    ) -> Grade:
        harness = self.harness
        if (harness.variant and name in _SOFTMAX_ONLY) or (harness.is_whole_module and name in _SDPA_ONLY):
            return Grade.SKIPPED
        if name in harness.left_out:
            return self.skip(name, harness.left_out[name])
        outcome = harness.run(check, self.cases.in_dtype(dtype or self.cases.dtype), on_crash)
        grade, first = outcome.grade, self._first_shown.setdefault(outcome.reason, name)
        if grade == Grade.FAIL and name in _OPTION_CHECKS:
            harness.left_out[name] = f"It needs `{name}` to pass."  # so that it hides nothing in later checks
        if grade == Grade.FAIL and first != name:
            return self.skip(name, f"It fails for the same reason as `{first}`.")
        is_repeat = grade == Grade.WARN and first != name
        self.findings.append(Finding(name, grade, f"As in `{first}`." if is_repeat else outcome.detail))
        return grade


def _in_arithmetic(harness: Harness, cases: Cases, names: set[str], autocast: bool) -> Outcome:
    """The named checks again in another dtype: the first failure, or else each cause of a warning once."""

    def outcomes() -> Iterator[Outcome]:
        if cases.dtype in HALF:
            yield agrees(harness, cases.half_precision_stress(), optional=True, only_warn=True)
        if autocast:
            mixed = agrees(harness, cases.mixed_dtypes())
            yield mixed._replace(grade=Grade.WARN) if mixed.grade == Grade.FAIL else mixed
        else:
            yield properties.output_dtype(harness, cases)
        for name, check in (_COMPARISONS | _INVARIANTS | _HAZARDS).items():
            if name in names:
                on_crash = Grade.WARN if name in _HAZARDS else Grade.FAIL
                yield harness.run(check, cases.in_dtype(cases.dtype), on_crash)

    cases, harness.autocast = replace(cases, brief=True), autocast
    try:
        ordinary = agrees(harness, cases.half_precision(), optional=True)
        if ordinary.grade not in (Grade.PASS, Grade.WARN):
            return ordinary
        warned: dict[Hashable, str] = {}
        for outcome in chain(outcomes(), [ordinary]):
            if outcome.grade == Grade.FAIL:
                return outcome
            if outcome.grade == Grade.WARN:
                warned.setdefault(outcome.reason, outcome.detail)
        return Outcome(Grade.WARN, " ".join(warned.values())) if warned else ordinary
    finally:
        harness.autocast = False


def _at_first_site(harness: Harness, cases: Cases, widest: torch.dtype) -> Outcome:
    """The other checks ran where `context.shared` is read. This one runs where it is first filled."""
    with harness.at_first_site():
        ordinary = agrees(harness, [Case("nothing shared yet", cases.call())])
        if ordinary.grade == Grade.FAIL:
            return ordinary
        return properties.backward_matches_forward(harness, cases.in_dtype(widest))


def _ordinary(harness: Harness, cases: Cases, parts: Parts) -> Outcome:
    # With no reference, nothing says that a variant has a result at every shape, as top-k has not.
    return agrees(harness, cases.ordinary(), parts, optional=harness.yardstick == "itself")


def _masked(harness: Harness, cases: Cases, masked: list[Case]) -> Outcome:
    fill = "A fill value such as -1e9 overflows float16: use -inf." if cases.dtype == torch.float16 else ""
    return agrees(harness, masked, if_not_finite=fill, if_crashed=fill)


def _shapes_to_try(harness: Harness, cases: Cases) -> Iterator[Cases]:
    """Heads and widths to try. An instance with parameters fits one shape, which is among their sizes."""
    parameters = harness.instance.parameters() if harness.instance else {}
    if cases.heads or not parameters:
        yield cases
        if harness.instance is None and not cases.heads:  # a class may refuse the usual shape
            yield replace(cases, heads=4, width=64)
        return
    sizes = sorted({size for parameter in parameters.values() for size in parameter.shape}, reverse=True)
    for heads in (1,) if harness.is_whole_module else (3, *(size for size in sizes if size <= _MAX_HEADS)):
        for width in dict.fromkeys((32, *sizes, *(size // heads for size in sizes if size % heads == 0))):
            yield replace(cases, heads=heads, width=width)


def _error(harness: Harness, cases: Cases) -> Exception | None:
    """Why the backend cannot run at this shape and dtype at all, if it cannot."""
    try:
        harness.differentiate(cases.call())
    except WrongKernelError:
        raise
    except Exception as error:
        return error
    return None
