"""`check_attention` passes right attention however it is written, and names each planted fault."""

import functools
import multiprocessing

import pytest
import torch
import torch.nn.functional as F

from tests.numerics import coarse
from tests.numerics.faulty import attention
from vitmask import Site, check_attention, masked_softmax
from vitmask.attention import masked_safe, reference, sdpa
from vitmask.attention.call import Call

check = functools.partial(check_attention, device="cpu")
NARROW = Site("attn", 0, 1, heads=1, head_dim=16, dim=16)
FOUR_HEADS = Site("attn", 0, 1, heads=4, head_dim=8, dim=32)


def without_half(backend):
    """The backend, refusing half precision. That saves two thirds of a check."""

    @functools.wraps(backend)
    def refusing(query, *inputs, **options):
        assert query.dtype.itemsize > 2
        return backend(query, *inputs, **options)

    return refusing


def names(report, grade):
    return {finding.name for finding in report.graded(grade)}


@pytest.mark.parametrize("site", [NARROW, pytest.param(None, marks=pytest.mark.slow)])
def test_masked_safe_passes_everything_and_the_random_state_is_untouched(site):
    state = torch.get_rng_state()
    with torch.no_grad():
        report = check(masked_safe, strict=True, site=site)
    assert report.ok
    assert {finding.grade for finding in report.findings} == {"pass"}
    assert torch.equal(torch.get_rng_state(), state)


def test_the_other_backends_are_right_but_have_hazards():
    fused, textbook = check(F.scaled_dot_product_attention), check(reference, strict=True, site=NARROW)
    assert fused.ok
    assert not fused.strict
    assert "NaN in padding" in names(fused, "warn")
    assert fused["bfloat16"].grade == "pass"
    assert "query gradient is off by 2" in fused["shared offsets"].detail  # a quarter, and not 0.3%
    assert "masked_safe" in fused["shared offsets"].detail
    assert not textbook.ok
    assert not names(textbook, "fail")
    assert {"bfloat16", "float16", "fully masked rows"} <= names(textbook, "warn")


# Each fault, the row that it fails, and words of its cause. Faults that hide no other share a check.
FAULTS = [
    {"no_scale": ("output", "scale is missing")},
    {"scale twice": ("output", "scale is applied twice")},
    {"subtle_scale": ("output", "1.0005 times")},
    {"wrong_axis": ("output", "wrong axis (queries)")},
    {"axes": ("output", "head and token axes are swapped")},
    {"long rows cut": ("output", "576")},
    {"detached": ("gradients", "detached"), "in place": ("inputs left alone", "`query` in place")},
    {"subtle_backward": ("gradients", "key gradient is 1.001 times")},
    {"always dropout": ("repeatable", "although dropout_p is 0")},
    {"batch leak": ("images do not mix", "another's output")},
    {
        "scale argument ignored": ("scale argument", "ignored"),
        "inverted": ("boolean masks", "mask is inverted"),
        "bias detached": ("float masks", "No gradient reaches the mask"),
        "sees next": ("is_causal", "off by one"),
        "tiled": ("enable_gqa", "repeat_interleave"),
        "not rescaled": ("dropout_p", "not rescaled"),
    },
    {
        "clamped": ("extreme scores", "spread 16"),
        "mask added": ("boolean masks", "added as 0/1"),
        "not itself": ("is_causal", "off by one"),
        "output dropout": ("dropout_p", "not to the weights"),
    },
    {"unstable": ("extreme scores", "overflows"), "mask ignored": ("boolean masks", "mask is ignored")},
    {"first head's mask": ("boolean masks", "(2, 4, 24, 24)")},
    {"weak fill": ("boolean masks", "off by")},
    {"-1e9": ("float16", "-1e9 overflows"), "bf16 only": ("bfloat16", "the output is off by")},
]


@pytest.mark.parametrize("faults", FAULTS, ids="+".join)
def test_a_fault_fails_and_is_named(faults):
    site = (
        FOUR_HEADS if faults.keys() & {"tiled", "first head's mask"} else None if "axes" in faults else NARROW
    )
    backend = functools.partial(attention, fault="+".join(faults))
    report = check(backend if "bf16 only" in faults else without_half(backend), site=site)
    assert not report.ok
    for row, cause in faults.values():
        assert report[row].grade == "fail"
        assert cause in report[row].detail


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        (lambda q, k, v: sdpa(k, q, v), "wrong order: k, q, v"),
        (lambda q, k, v: sdpa(q, k, v, scale=1 / 32**0.5), "the model's width"),
        (lambda q, k, v: sdpa(q, k, v, scale=3 / 8**0.5), "scale is wrong: 3 times"),
        (lambda q, k, v: sdpa(q, k, v, scale=0.1 / 8**0.5), "scale is wrong: 0.1 times"),
        (lambda q, k, v: sdpa(q, k, v) / 2, "0.5 times what it should be: the weights do not sum to 1"),
        (lambda q, k, v: sdpa(*(x.transpose(1, 2).reshape(x.shape) for x in (q, k, v))), "split wrongly"),
    ],
)
def test_a_wrong_formula_is_named_as_diff_models_would(wrong, cause):
    assert cause in check(wrong, site=FOUR_HEADS)["output"].detail


@pytest.mark.parametrize(
    ("fault", "row", "cause"),
    [
        ("scale ignored", "bfloat16", "`scale` argument is ignored"),
        ("scale off", "bfloat16", "scale is wrong: about 1.01"),
        pytest.param("not causal", "bfloat16", "`is_causal` is ignored", marks=pytest.mark.slow),
        ("mask ignored under autocast", "bfloat16 autocast", "mask is ignored"),
    ],
)
def test_a_fault_in_one_arithmetic_alone_fails_and_is_reported_once(fault, row, cause):
    report = check(functools.partial(coarse.wrong_in_half, fault=fault), site=NARROW)
    assert report[row].grade == "fail"
    assert report["float16 autocast"].grade == "skipped"
    assert cause in report[row].detail


def test_a_cast_that_autocast_undoes_is_a_warning():
    report = check(coarse.undone_by_autocast, site=NARROW)
    assert (report["bfloat16"].grade, report["bfloat16 autocast"].grade) == ("pass", "warn")


@pytest.mark.parametrize(
    "kernel",
    [
        coarse.in_tf32,
        pytest.param(coarse.cast_to_half, marks=pytest.mark.slow),
        pytest.param(functools.partial(coarse.in_tf32, truncate=False), marks=pytest.mark.slow),
        pytest.param(functools.partial(coarse.cast_to_half, dtype="float16"), marks=pytest.mark.slow),
    ],
)
def test_coarser_arithmetic_is_a_warning_and_a_scale_one_percent_off_still_fails(kernel):
    right, wrong = check(kernel, site=NARROW), check(functools.partial(kernel, factor=1.01), site=NARROW)
    assert right.ok, right
    assert right["output"].grade == "warn"
    assert wrong["output"].grade == "fail"
    assert "1.01" in wrong["output"].detail


def tiled_heads(call):
    copies = (1, call.query.shape[1] // call.key.shape[1], 1, 1)
    return (
        call._replace(key=call.key.repeat(copies), value=call.value.repeat(copies))
        if call.enable_gqa
        else call
    )


@pytest.mark.parametrize(
    ("helper", "broken", "row"),
    [
        ("softmax_scale", lambda call: call.scale or 1 / call.query.shape[-1], "output"),
        ("with_repeated_heads", tiled_heads, "enable_gqa"),
    ],
)
def test_the_oracle_catches_a_fault_in_what_the_backends_share(helper, broken, row, monkeypatch):
    monkeypatch.setattr(Call, helper, broken)
    report = check(without_half(reference), site=FOUR_HEADS)
    assert report[row].grade == "fail"


def test_rows_repaired_too_late_are_named():
    report = check(without_half(functools.partial(attention, fault="repaired")), site=NARROW)
    assert not report.strict
    assert "repaired after the softmax" in report["fully masked rows"].detail


def by_einsum(q, k, v):
    batch, heads, _, width = q.shape
    scores = torch.einsum("bhie,bhje->bhij", q / width**0.25, k / width**0.25)
    return torch.einsum("bhij,bhje->bhie", scores.log_softmax(-1).exp(), v).reshape(
        batch, heads, -1, v.shape[-1]
    )


def with_float32_softmax(query, key, value, attn_mask=None, scale=None):
    scores = (query @ key.mT).float() * (scale or query.shape[-1] ** -0.5)
    return masked_softmax(scores, attn_mask).to(value.dtype) @ value


def online(q, k, v, attn_mask=None):
    assert attn_mask is None
    peak, total, output = torch.full_like(q[..., :1], -torch.inf), 0, 0
    for keys, values in zip(k.split(16, -2), v.split(16, -2), strict=True):
        scores = q @ keys.mT * (q.shape[-1] ** -0.5 * 1.4426950408889634)
        previous, peak = peak, torch.maximum(peak, scores.detach().amax(-1, keepdim=True))
        weights, decay = (scores - peak).exp2(), (previous - peak).exp2()
        total, output = total * decay + weights.sum(-1, keepdim=True), output * decay + weights @ values
    return output / total


def half_only(q, k, v):
    assert q.dtype == torch.bfloat16
    return F.scaled_dot_product_attention(q, k, v)


@pytest.mark.parametrize("site", [NARROW, pytest.param(None, marks=pytest.mark.slow)])
@pytest.mark.parametrize("correct", [attention, by_einsum, with_float32_softmax, online, half_only])
def test_correct_code_passes_however_it_is_written(correct, site):
    report = check(correct, site=site)
    assert report.ok, report
    assert report["output"].grade == report["gradients"].grade == "pass"
    if correct in (by_einsum, online):
        assert {"boolean masks", "is_causal", "dropout_p"} <= names(report, "not supported")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda q, k, v: 1 / 0, "ZeroDivisionError"),
        (lambda q, k, v: (sdpa(q, k, v), None), "returns a tuple"),
        (lambda q, k, v: sdpa(q, k, v).transpose(1, 2), "axes are swapped"),
        (lambda q, k, v: sdpa(q, k, v).log(), "not finite on ordinary input"),
        (lambda q, k, v: q * 0, "No input gets a gradient"),
    ],
)
def test_nonsense_is_reported_not_raised(function, message):
    report = check(without_half(function), variant=True, site=NARROW)
    assert not report.ok
    assert message in report.table(width=300)


@pytest.mark.parametrize(
    "allow_tf32",
    [
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    ],
)
def test_tf32_is_turned_off_and_on_again_whichever_switch_set_it(allow_tf32):
    def in_a_process_of_its_own():  # torch never forgets which switch was used
        matmul, convolution, seen = torch.backends.cuda.matmul, torch.backends.cudnn.conv, set()
        torch.backends.cudnn.allow_tf32 = True  # torch's default, which an earlier run may have changed
        allow_tf32()
        check(lambda q, k, v: seen.update({matmul.fp32_precision, convolution.fp32_precision}))
        assert seen - {"none"} == {"ieee"}
        assert matmul.fp32_precision == convolution.fp32_precision == "tf32"

    process = multiprocessing.get_context("fork").Process(target=in_a_process_of_its_own)
    process.start()
    process.join()
    assert process.exitcode == 0
