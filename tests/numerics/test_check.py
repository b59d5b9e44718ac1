import functools
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from examples.sigmoid_attention import sigmoid_attention
from examples.softcap_attention import softcap_attention
from tests.numerics import coarse
from tests.numerics.faulty import attention, scale_gradient
from tests.watching.loops import Net, batch
from vitmask import Site, check_attention, masked_softmax, swap_attention
from vitmask.attention import masked_safe, reference, sdpa
from vitmask.attention.call import Call
from vitmask.numerics import precision
from vitmask.numerics.probes import probe

check = functools.partial(check_attention, device="cpu")
NARROW = Site("attn", 0, 1, heads=1, head_dim=16, dim=16)
INVARIANTS = ["backward agrees with forward", "masked keys have no influence", "images do not mix"]


def names(report, grade):
    return {finding.name for finding in report.graded(grade)}


def test_masked_safe_passes_everything_and_the_random_state_is_untouched():
    state = torch.get_rng_state()
    with torch.no_grad():
        report = check(masked_safe, strict=True)
    assert report.ok
    assert {finding.grade for finding in report.findings} == {"pass"}
    assert torch.equal(torch.get_rng_state(), state)


def test_the_other_backends_are_right_but_have_hazards():
    fused, textbook = check(sdpa), check(reference, strict=True)
    assert fused.ok
    assert not fused.strict
    assert "NaN in padding" in names(fused, "warn")
    assert fused["bfloat16"].grade == "pass"
    assert "query gradient is off by 2" in fused["shared offsets"].detail  # a quarter, and not 0.3%
    assert "masked_safe" in fused["shared offsets"].detail
    assert not textbook.ok
    assert not names(textbook, "fail")
    assert {"bfloat16", "float16", "fully masked rows"} <= names(textbook, "warn")


@pytest.mark.parametrize(
    ("fault", "row", "cause"),
    [
        ("no_scale", "output", "scale is missing"),
        ("scale twice", "output", "scale is applied twice"),
        ("subtle_scale", "output", "1.0005 times"),
        ("scale argument ignored", "scale argument", "ignored"),
        ("wrong_axis", "output", "wrong axis"),
        ("axes", "output", "head and token axes are swapped"),
        ("mask ignored", "boolean masks", "mask is ignored"),
        ("inverted", "boolean masks", "mask is inverted"),
        ("mask added", "boolean masks", "added as 0/1"),
        ("-1e9", "float16", "-1e9 overflows"),
        ("detached", "gradients", "detached"),
        ("subtle_backward", "gradients", "key gradient is 1.001 times"),
        ("always dropout", "repeatable", "although dropout_p is 0"),
        ("not rescaled", "dropout_p", "not rescaled"),
        ("tiled", "enable_gqa", "repeat_interleave"),
        ("sees next", "is_causal", "off by one"),
        ("not itself", "is_causal", "off by one"),
        ("in place", "inputs left alone", "`query` in place"),
        ("unstable", "extreme scores", "overflows"),
        ("clamped", "extreme scores", "spread 16"),
        ("long rows cut", "output", "576"),
        ("first head's mask", "boolean masks", "(2, 3, 24, 24)"),
        ("weak fill", "boolean masks", "off by"),
        ("bias detached", "float masks", "No gradient reaches the mask"),
        ("output dropout", "dropout_p", "not to the weights"),
        ("batch leak", "images do not mix", "another's output"),
        ("bf16 only", "bfloat16", "the output is off by"),
    ],
)
def test_a_fault_fails_and_is_named(fault, row, cause):
    site = None if fault in ("axes", "tiled", "first head's mask") else NARROW  # those three need heads
    report = check(functools.partial(attention, fault=fault), site=site)
    assert not report.ok
    assert report[row].grade == "fail"
    assert cause in report[row].detail


@pytest.mark.parametrize(
    ("fault", "row", "cause"),
    [
        ("scale ignored", "bfloat16", "`scale` argument is ignored"),
        ("scale off", "bfloat16", "scale is wrong: about 1.01"),
        pytest.param("not causal", "bfloat16", "`is_causal` is ignored", marks=pytest.mark.slow),
        ("mask ignored under autocast", "bfloat16 autocast", "mask is ignored"),
    ],
)
def test_a_fault_in_one_arithmetic_alone_fails(fault, row, cause):
    report = check(functools.partial(coarse.wrong_in_half, fault=fault), site=NARROW)
    assert report[row].grade == "fail"
    assert cause in report[row].detail


def test_so_does_a_variants():
    report = check(functools.partial(coarse.wrong_in_half, fault="scale ignored"), variant=True, site=NARROW)
    assert "something else in torch.bfloat16" in report["bfloat16"].detail


def test_a_cast_that_autocast_undoes_is_a_warning():
    report = check(coarse.undone_by_autocast, site=NARROW)
    assert (report["bfloat16"].grade, report["bfloat16 autocast"].grade) == ("pass", "warn")


@pytest.mark.parametrize(
    "kernel",
    [
        coarse.in_tf32,
        coarse.cast_to_half,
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


@pytest.mark.parametrize(("factor", "ok"), [pytest.param(1, True, marks=pytest.mark.slow), (1.1, False)])
def test_finite_differences_see_through_a_cast_to_half(factor, ok):
    def variant(q, k, v):
        return coarse.cast_to_half(scale_gradient(q, factor), k, v)

    assert check(variant, variant=True, site=NARROW).ok == ok


def test_a_device_without_float64_is_given_none(monkeypatch):
    def refusing(q, k, v):
        seen.add(q.dtype)
        return sdpa(q, k, v)

    seen = set()
    monkeypatch.setattr(precision, "has_float64", lambda device: False)
    assert check(refusing, site=NARROW).ok
    probed = probe(
        model := swap_attention(Net(dropout=0.0), refusing), lambda: model(batch(1)[0]), torch.float32
    )
    assert probed["block.attn"]["budget_used"] < 1
    assert seen == {torch.float32, torch.bfloat16, torch.float16}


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
    assert check(reference, site=Site("attn", 0, 1, heads=4, head_dim=4, dim=16))[row].grade == "fail"


def test_rows_repaired_too_late_are_named():
    report = check(functools.partial(attention, fault="repaired"), site=NARROW)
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


@pytest.mark.parametrize(
    "correct", [attention, by_einsum, with_float32_softmax, online, half_only, F.scaled_dot_product_attention]
)
def test_correct_code_passes_however_it_is_written(correct):
    report = check(correct)
    assert report.ok, report
    assert report["output"].grade == report["gradients"].grade == "pass"


def test_arguments_that_are_left_out_are_not_supported():
    assert {"boolean masks", "is_causal", "dropout_p"} <= names(check(by_einsum), "not supported")


def top_four(q, k, v, attn_mask=None):
    weights = masked_softmax(q @ k.mT / 4, attn_mask)
    return (weights * (weights >= weights.topk(4).values[..., -1:])) @ v


@pytest.mark.parametrize("variant", [sigmoid_attention, softcap_attention, top_four])
def test_a_variant_is_held_to_the_invariants_alone(variant):
    assert not check(variant, site=NARROW).ok
    report = check(variant, variant=True, site=NARROW)
    assert report.ok, report
    assert set(INVARIANTS) <= names(report, "pass")


@pytest.mark.parametrize(
    ("row", "broken"),
    list(
        zip(
            INVARIANTS,
            [
                lambda q, k, v, attn_mask=None: sigmoid_attention(scale_gradient(q, 1.01), k, v, attn_mask),
                lambda q, k, v, attn_mask=None: sigmoid_attention(
                    q, k - k.mean(-2, keepdim=True), v, attn_mask
                ),
                lambda q, k, v, attn_mask=None: sigmoid_attention(q / q.std(), k, v, attn_mask),
            ],
            strict=True,
        )
    ),
)
def test_a_broken_variant_fails_its_invariant(row, broken):
    assert names(check(broken, variant=True, site=NARROW), "fail") == {row}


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
    report = check(function, variant=True, site=NARROW)
    assert not report.ok
    assert message in report.table(width=300)


@pytest.mark.parametrize(
    "switch", ["torch.set_float32_matmul_precision('high')", "matmul.fp32_precision = 'tf32'"]
)
def test_tf32_is_turned_off_and_on_again_whichever_switch_set_it(switch):
    program = f"""
import torch
from vitmask.numerics.precision import without_tf32
matmul = torch.backends.cuda.matmul
{switch}
with without_tf32():
    print(matmul.fp32_precision)
print(matmul.fp32_precision)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["ieee", "tf32"]
