"""A RoPE of one's own: a right one passes, and rounded angles are named."""

import pytest
import torch
import torch.nn.functional as F

from vitmask import Site, check_attention, swap_attention
from vitmask.attention import masked_safe
from vitmask.attention.adapter import Adapter
from vitmask.attention.call import Call
from vitmask.models.build import build_model
from vitmask.numerics.judge import Verdict, judge
from vitmask.numerics.probes import probe
from vitmask.numerics.runner import Runner
from vitmask.settings import ModelSettings

SITE = Site("attn", 0, 1, 2, 16, 32, (4, 4))


def rope(angles_of, attend):
    def rotated(x):
        wide = torch.promote_types(x.dtype, torch.float32)
        places, rates = torch.arange(x.shape[-2], dtype=wide), 100 ** -torch.linspace(0.1, 1, 8, dtype=wide)
        angles, (a, b) = angles_of(places, rates).to(wide), x.to(wide).chunk(2, -1)
        return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1).to(
            x.dtype
        )

    def attention(query, key, value, attn_mask=None):
        return attend(rotated(query), rotated(key), value, attn_mask)

    attention.variant = True
    return attention


def by_product(places, rates):
    return places[:, None] @ rates[None]


@pytest.mark.parametrize("attend", [F.scaled_dot_product_attention, masked_safe])
def test_a_right_one_is_within_its_budget_at_large_scores(attend):
    query, key, value = torch.randn(3, 2, 2, 33, 16)
    call = Call(4 * query, 4 * key, value).to(torch.bfloat16)
    runner = Runner(Adapter(rope(torch.outer, attend)), torch.device("cpu"), autocast=True)
    assert judge(runner, call).verdict == Verdict.WITHIN_BUDGET


def test_float32_angles_of_a_long_sequence_are_within_the_budget_and_coarser_ones_are_not():
    call = Call(*torch.randn(3, 1, 1, 1025, 16))

    def in_16_bits(places, rates):
        angles = torch.outer(places, rates)
        return (
            angles if angles.dtype == torch.float64 else (angles.view(torch.int32) & -256).view(torch.float32)
        )

    right, coarse = (
        judge(Runner(Adapter(rope(angles_of, masked_safe)), torch.device("cpu")), call).verdict
        for angles_of in (torch.outer, in_16_bits)
    )
    assert (right, coarse) == (Verdict.WITHIN_BUDGET, Verdict.COARSER_ROUNDING)


@pytest.mark.parametrize("attend", [F.scaled_dot_product_attention, masked_safe])
def test_a_fused_kernel_does_not_excuse_scores_that_are_rounded_beside_it(attend):
    def both(query, key, value):
        return attend(query, key, value) + (query @ key.mT / 4).softmax(-1) @ value

    both.variant = True
    query, key, value = torch.randn(3, 2, 2, 65, 16, generator=torch.Generator().manual_seed(0))
    call = Call(8 * query, 4 * key, value).to(torch.bfloat16)
    runner = Runner(Adapter(both), torch.device("cpu"), autocast=True)
    assert judge(runner, call).verdict == Verdict.COARSER_ROUNDING


@pytest.mark.slow
def test_check_names_angles_that_autocast_rounds():
    report = " ".join(str(check_attention(rope(by_product, masked_safe), site=SITE)).split())
    assert "Autocast rounds the float32 matmul at" in report
    assert "softmax in float32" not in report


def test_a_probe_names_angles_that_autocast_rounds():
    backend = rope(by_product, F.scaled_dot_product_attention)
    model = build_model(ModelSettings.parse({"depth": 1, "patch_size": 2}), 2)
    torch.nn.init.normal_(model.blocks[0].attn.qkv.weight, std=0.2)
    swap_attention(model, backend)
    (site,) = probe(model, lambda: model(torch.randn(1, 3, 28, 28)), torch.bfloat16).values()
    assert site["rounded_by_autocast"].startswith(f"matmul at {__file__}, line ")
