"""The probes, the NaN trace and `diff_models` on attention that is written out by hand."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.models.swin_transformer import SwinTransformer

from vitmask import diff_models, swap_attention
from vitmask.attention import masked_safe
from vitmask.numerics.nan_trace import locate_non_finite
from vitmask.numerics.probes import probe

TOKENS = torch.randn(2, 24, 32, generator=torch.Generator().manual_seed(0))


class Attention(nn.Module):
    def __init__(self, scale=0.25, axes=(-1,), dropout=0.0, mix_heads=False):
        super().__init__()
        self.num_heads, self.scale, self.axes, self.mix_heads, self.blocked = 2, scale, axes, mix_heads, None
        self.qkv, self.drop, self.proj = nn.Linear(32, 96), nn.Dropout(dropout), nn.Linear(32, 32)

    def forward(self, x):
        query, key, value = self.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        for axis in self.axes:
            scores = query @ key.transpose(-2, -1) * self.scale
            if self.blocked is not None:
                scores = scores.masked_fill(self.blocked, -torch.inf)
            weights = self.drop(scores.softmax(axis))
            value = (weights.flip(1) if self.mix_heads else weights) @ value
        return self.proj(value.transpose(1, 2).flatten(2))


class Model(nn.Module):
    def __init__(self, checkpointing=False, **options):
        super().__init__()
        self.checkpointing, self.first, self.attn = checkpointing, nn.Linear(32, 32), Attention(**options)

    def forward(self, x):
        x = self.first(x)
        return checkpoint(self.attn, x, use_reentrant=False) if self.checkpointing else self.attn(x)


def probed(model, inputs=TOKENS, dtype=torch.float32):
    return probe(model, lambda: model(inputs), dtype, loss=lambda output: output.float().square().mean())


@pytest.mark.parametrize("options", [{}, {"dropout": 0.1}, {"checkpointing": True}, {"axes": (-1, -1)}])
def test_the_models_own_arithmetic_is_within_budget_in_float32(options):
    (site,) = probed(Model(**options)).values()
    assert site["budget_used"] < 1
    assert (site["scale"], site["upstream"], site["fault"]) == (1, "real", None)
    assert site["dropout_p"] == options.get("dropout", 0)


def test_swapped_it_passes_its_dropout_too():
    assert probed(swap_attention(Model(dropout=0.1), masked_safe))["attn"]["dropout_p"] == 0.1


def test_it_rounds_coarsely_in_bfloat16_with_large_scores():
    site = probed(Model(), 12 * TOKENS, torch.bfloat16)["attn"]
    assert site["budget_used"] > 1 > site["float32_budget_used"]
    assert site["is_rounding"]


def test_a_missing_scale_shows_in_the_row():
    assert probed(Model(scale=1.0))["attn"]["scale"] == 4


@pytest.mark.parametrize(("axes", "name"), [((-2,), "attn"), ((-1, -2), "attn#2")])
def test_a_softmax_over_the_queries_is_another_formula(axes, name):
    site = probed(Model(axes=axes))[name]
    assert site["budget_used"] > 1
    assert site["is_rounding"] is False


def test_what_is_not_recognised_is_left_out():
    assert probed(Model(mix_heads=True)) == {}


def test_swins_shifted_windows_are_probed():
    model = SwinTransformer([4, 4], 16, [2], [2], [4, 4], attention_dropout=0.1, num_classes=3)
    sites = probed(model, torch.randn(2, 3, 32, 32))
    assert list(sites) == ["features.1.0.attn", "features.1.1.attn"]
    for site in sites.values():
        assert site["budget_used"] < 1
        assert (site["tokens"], site["dropout_p"], site["fault"]) == (16, 0.1, None)


def test_the_nan_trace_names_the_site_and_its_fully_masked_row():
    model = Model(dropout=0.1)
    model.attn.blocked = (torch.arange(24) == 5)[:, None]
    origin = locate_non_finite(model, lambda: model(TOKENS).sum())
    assert (origin.module, origin.cause, origin.facts["query"]) == ("attn", "masked_rows", 5)
    swap_attention(model, masked_safe)
    assert locate_non_finite(model, lambda: model(TOKENS).sum()) is None


@pytest.mark.parametrize("swap", [False, True])
def test_diff_models_sees_through_it(swap):
    stock = Model(dropout=0.1)
    mine = swap_attention(copy.deepcopy(stock), masked_safe) if swap else copy.deepcopy(stock)
    assert (report := diff_models(stock, mine, TOKENS)), report
    assert (report := diff_models(mine, stock, TOKENS)), report
    mine.attn.scale = 0.5
    assert "scale is wrong: 2 times" in " ".join(str(diff_models(stock, mine, TOKENS)).split())
