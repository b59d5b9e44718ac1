import functools

import pytest
import torch

from tests.attention import own_variants as own
from tests.commands import ROOT
from tests.numerics.test_check import check, names
from vitmask import Site, masked_softmax
from vitmask.attention import reference
from vitmask.cli.main import main

FILE = ROOT / "tests" / "attention" / "own_variants.py"
SMALL = Site("attn", 0, 1, heads=1, head_dim=32, dim=32)


def test_without_a_reference_it_says_that_the_formula_is_unchecked():
    report = check(own.Tempered, variant=True, site=SMALL)
    assert report.ok, report
    assert "the formula itself is unchecked" in " ".join(str(report).split())
    assert "loses precision" in report["bfloat16"].detail


@pytest.mark.parametrize("reference", [own.tempered, own.Tempered])
def test_a_reference_gets_the_parameters_and_shows_a_wrong_use_of_them(reference):
    right = check(own.Tempered, reference=reference, site=SMALL)
    assert right.ok, right
    assert "unchecked" not in str(right)
    assert names(check(own.Multiplied, reference=reference, site=SMALL), "fail") == {"output"}


def test_a_variant_on_the_fused_kernel_is_right_at_any_scores_and_in_any_dtype():
    def doubled(query, key, value, attn_mask=None):
        return 2 * torch.nn.functional.scaled_dot_product_attention(query, key, value, attn_mask)

    report = check(
        doubled, reference=lambda *inputs, attn_mask=None: 2 * reference(*inputs, attn_mask), site=SMALL
    )
    assert report.ok, report
    assert {"extreme scores", "bfloat16", "float16"} <= names(report, "pass")


@pytest.mark.parametrize("reference", [None, own.plainly_capped])
def test_a_softmax_over_the_wrong_axis_fails(reference):
    assert not check(functools.partial(own.capped, axis=-2), variant=True, reference=reference, site=SMALL).ok


def test_a_parameter_whose_gradient_is_cut_off_fails():
    report = check(own.Detached, variant=True, site=SMALL)
    assert names(report, "fail") == {"backward agrees with forward"}
    assert "parameter temperature" in report["backward agrees with forward"].detail


def test_an_instance_is_checked_at_the_shape_that_it_fits_and_is_left_alone():
    instance = own.Tempered(Site("", 0, 1, 5, 32, 160))
    before = instance.temperature.clone()
    assert check(instance, variant=True).ok
    assert torch.equal(instance.temperature, before)
    assert instance.temperature.grad is None


@pytest.mark.parametrize("variant", [False, True])
def test_one_crash_is_one_failure_and_hides_nothing(variant):
    def unbatched_masks(query, key, value, attn_mask=None):
        scores = query @ key.mT * query.shape[-1] ** -0.5
        if attn_mask is not None:
            bias = scores.new_zeros(scores.shape[-2:])
            bias += attn_mask if attn_mask.is_floating_point() else torch.where(attn_mask, 0, -torch.inf)
            scores = scores + bias
        return masked_softmax(scores, None) @ value

    report = check(unbatched_masks, variant=variant, site=SMALL)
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
        ("attention=relative_bias input=native model.depth=1", 0, "boolean masks"),
        ("attention=window model.global_pool=map", 1, "attention.sites"),
    ],
)
def test_check_at_a_models_own_shapes_and_options(overrides, code, said, capfd):
    assert main(["check", "trainer.accelerator=cpu", *overrides.split()]) == code
    assert said in " ".join(capfd.readouterr().out.split())
