"""`check_attention` on variants, with a reference or without, and `vitmask check` inside a model."""

import functools

import pytest
import torch

from examples.sigmoid_attention import sigmoid_attention
from tests.attention import own_variants as own
from tests.commands import ROOT
from tests.numerics import coarse
from tests.numerics.faulty import scale_gradient
from tests.numerics.test_check import NARROW, check, names, without_half
from vitmask import Site, masked_softmax
from vitmask.attention import reference, sdpa
from vitmask.cli.main import main

FILE = ROOT / "tests" / "attention" / "own_variants.py"
INVARIANTS = {"backward agrees with forward", "masked keys have no influence", "images do not mix"}


def top_four(q, k, v, attn_mask=None):
    weights = masked_softmax(q @ k.mT / 4, attn_mask)
    return (weights * (weights >= weights.topk(4).values[..., -1:])) @ v


@pytest.mark.parametrize("variant", [top_four, pytest.param(sigmoid_attention, marks=pytest.mark.slow)])
def test_a_variant_is_held_to_the_invariants_alone(variant):
    assert not check(variant, site=NARROW).ok
    report = check(variant, variant=True, site=NARROW)
    assert report.ok, report
    assert names(report, "pass") >= INVARIANTS
    assert "the formula itself is unchecked" in " ".join(str(report).split())


def test_a_broken_variant_fails_its_invariants():
    def broken(q, k, v, attn_mask=None):
        return sigmoid_attention(
            scale_gradient(q, 1.01) / q.std(), k - k.mean(-2, keepdim=True), v, attn_mask
        )

    assert names(check(without_half(broken), variant=True, site=NARROW), "fail") == INVARIANTS


def test_a_variant_that_is_wrong_in_one_arithmetic_alone_fails():
    def wrong(q, k, v, scale=None):
        return coarse.wrong_in_half(q, k, v, scale=scale, fault="scale ignored")

    assert "something else in torch.bfloat16" in check(wrong, variant=True, site=NARROW)["bfloat16"].detail


@pytest.mark.parametrize(("factor", "ok"), [pytest.param(1, True, marks=pytest.mark.slow), (1.1, False)])
def test_finite_differences_see_through_a_cast_to_half(factor, ok):
    def variant(q, k, v):
        return coarse.cast_to_half(scale_gradient(q, factor), k, v)

    assert check(without_half(variant), variant=True, site=NARROW).ok == ok


class Unmasked(own.Tempered):
    def __init__(self, site, detach=False, half=False):
        super().__init__(site)
        self.detach, self.formula = detach, own.tempered if half else without_half(own.tempered)

    def forward(self, query, key, value):
        return self.formula(
            query, key, value, None, self.temperature.detach() if self.detach else self.temperature
        )


@pytest.mark.parametrize("reference", [own.tempered, own.Tempered])
def test_a_reference_gets_the_parameters_and_shows_a_wrong_use_of_them(reference):
    right = check(
        functools.partial(Unmasked, half=reference is own.tempered), reference=reference, site=NARROW
    )
    assert right.ok, right
    assert "unchecked" not in str(right)
    assert names(check(own.Multiplied, reference=reference, site=NARROW), "fail") == {"output"}


def test_a_variant_on_the_fused_kernel_is_right_at_any_scores_and_in_any_dtype():
    report = check(lambda q, k, v: 2 * sdpa(q, k, v), reference=lambda *qkv: 2 * reference(*qkv), site=NARROW)
    assert report.ok, report
    assert {"extreme scores", "bfloat16", "float16"} <= names(report, "pass")


def test_a_softmax_over_the_wrong_axis_fails():
    report = check(without_half(wrong := functools.partial(own.capped, axis=-2)), variant=True, site=NARROW)
    assert "wrong axis (queries)" in report["softmax axis"].detail
    assert not report.ok
    report = check(wrong, reference=own.plainly_capped, site=NARROW)
    assert "differs from its reference" in report["output"].detail


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        (
            lambda q, k, v, attn_mask=None: own.capped(q * q.shape[-1] ** 0.5, k, v, attn_mask),
            "scale is missing",
        ),
        (lambda q, k, v, attn_mask=None: own.capped(q * 1.3, k, v, attn_mask), "1.3 times what it should be"),
        (
            lambda q, k, v, attn_mask=None: own.capped(q, k, v, attn_mask) / 2,
            "0.5 times that of its reference",
        ),
        (lambda q, k, v, attn_mask=None: own.capped(q, k, v), "The mask is ignored"),
    ],
)
def test_a_mistake_in_a_variant_is_named(wrong, cause):
    assert cause in str(check(wrong, reference=own.plainly_capped, site=NARROW))


def test_a_parameter_whose_gradient_is_cut_off_fails():
    report = check(functools.partial(Unmasked, detach=True), variant=True, site=NARROW)
    assert names(report, "fail") == {"backward agrees with forward"}
    assert "parameter temperature" in report["backward agrees with forward"].detail


def test_an_instance_is_checked_at_the_shape_that_it_fits_and_is_left_alone():
    instance = Unmasked(Site("", 0, 1, 2, 32, 64), half=True)
    before = instance.temperature.clone()
    report = check(instance, variant=True)
    assert report.ok, report
    assert "loses precision" in report["bfloat16"].detail
    assert torch.equal(instance.temperature, before)
    assert instance.temperature.grad is None


@pytest.mark.parametrize("variant", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_one_crash_is_one_failure_and_hides_nothing(variant):
    def unbatched_masks(query, key, value, attn_mask=None):
        scores = query @ key.mT * query.shape[-1] ** -0.5
        if attn_mask is not None:
            bias = scores.new_zeros(scores.shape[-2:])
            bias += attn_mask if attn_mask.is_floating_point() else torch.where(attn_mask, 0, -torch.inf)
            scores = scores + bias
        return masked_softmax(scores, None) @ value

    report = check(unbatched_masks, variant=variant, site=NARROW)
    assert names(report, "fail") == {"boolean masks"}
    assert "loses precision" in report["bfloat16"].detail


@pytest.mark.parametrize(
    ("overrides", "code", "said"),
    [
        (
            "attention=tests.numerics.faulty.attention attention.fault=inverted model.depth=1",
            0,
            "(2, 4, 16, 16)",
        ),
        ("attention=tests.numerics.faulty.attention attention.fault=inverted input=native", 1, "is inverted"),
        (f"attention={FILE}:capped variant=true model.attn_drop_rate=0.1", 1, "needs `dropout_p`"),
        (
            f"attention={FILE}:capped attention.cap=3 attention.reference={FILE}:plainly_capped "
            "model.depth=1",
            0,
            "plainly",
        ),
        ("attention=relative_bias input=native model.depth=1 model.num_heads=1", 0, "boolean masks"),
        ("attention=window model.global_pool=map", 1, "attention.sites"),
    ],
)
def test_check_at_a_models_own_shapes_and_options(overrides, code, said, capfd):
    assert main(["check", "trainer.accelerator=cpu", *overrides.split()]) == code
    assert said in " ".join(capfd.readouterr().out.split())
