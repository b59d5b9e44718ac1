"""`diff_models` finds each planted fault, in the right module, and names its cause."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

from examples.copied_attention import FAULTS, with_copied_attention
from tests.numerics.twins import IMAGES, Applying, block, forward_of, timm_vit, vit
from vitmask import diff_models, swap_attention
from vitmask.attention import masked_safe

FIRST, LAST = (f"encoder.layers.encoder_layer_{index}" for index in (0, 1))


def found(report):
    assert not report.ok
    assert max(map(len, str(report).splitlines())) <= 80
    return {difference.kind: difference for difference in report.differences}


def slow_except(cases, *quick):
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]


EXPECTED = {
    "default_init": ({"initialisation"}, None, "default initialisation"),
    "xavier_apart": ({"initialisation"}, None, "Xavier"),
    "dropout_in_eval": ({"randomness"}, FIRST, "left on in eval"),
    "batch_first": ({"output", "mixing"}, FIRST, "batch_first"),
    "no_scale": ({"output"}, FIRST, "scale is missing"),
    "softmax_axis": ({"output"}, FIRST, "wrong axis (queries)"),
    "split_heads": ({"output"}, FIRST, "heads are split wrongly"),
    "swapped_qk": ({"output"}, FIRST, "wrong order: k, q, v"),
    "detached_key": ({"gradient"}, LAST, "k.weight: a path is detached"),
    "no_bias": ({"output", "missing"}, FIRST, "out_proj.bias"),
    "late_dropout": ({"dropout"}, FIRST, "another tensor"),
}


@pytest.mark.parametrize(
    "fault", slow_except(FAULTS, "xavier_apart", "split_heads", "detached_key", "no_bias", "late_dropout")
)
def test_each_fault_of_the_example_behind_a_head_of_zeros(fault):
    kinds, layer, cause = EXPECTED[fault]
    stock = vit()
    assert not stock.heads.head.weight.any()
    report = diff_models(stock, with_copied_attention(vit(), fault), IMAGES)
    assert found(report).keys() == kinds
    assert report.first == (layer and f"{layer}.self_attention")
    assert cause in report.differences[0].cause


@pytest.mark.parametrize("batch", slow_except([1, 3], 1))
def test_three_faults_at_once(batch):
    mine = with_copied_attention(vit(), "default_init", "dropout_in_eval", "batch_first")
    report = diff_models(vit(), mine, torch.randn(batch, 3, 16, 16))
    assert found(report).keys() == {"initialisation", "randomness", "output", "mixing"}
    assert {difference.module for difference in report.differences} == {report.first, None}
    assert str(report).startswith(f"`mine` differs from `stock`, first in\n{FIRST}.self_attention.")


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def by_hand_norm(self, x):
    return (x - x.mean(-1, keepdim=True)) / (
        x.var(-1, keepdim=True) + self.eps
    ).sqrt() * self.weight + self.bias


def overwritten_sigmoid(x):
    return F.gelu(x) + x.sigmoid().mul_(0)


def residuals(first=lambda x: x, second=lambda x: x):
    def forward(self, x):
        y = self.ln_1(x)
        x = first(x) + self.self_attention(y, y, y, need_weights=False)[0]
        return second(x) + self.mlp(self.ln_2(x))

    return forward


def put(path, value):
    parent, _, name = path.rpartition(".")
    return lambda layer: setattr(layer.get_submodule(parent), name, value)


def rewrite(path, forward):
    return lambda layer: forward_of(layer.get_submodule(path), forward)


IN_ONE_BLOCK = {
    "eps": (put("ln_2.eps", 1e-5), "output", ".ln_2", "eps is 1e-05"),
    "variance": (rewrite("ln_1", by_hand_norm), "output", ".ln_1", "n - 1"),
    "relu": (put("mlp.1", nn.ReLU(inplace=True)), "output", ".mlp.1", "ReLU"),
    "tanh": (put("mlp.1", nn.GELU("tanh")), "output", ".mlp.1", "approximate is tanh"),
    "quick": (put("mlp.1", Applying(lambda x: x * (1.702 * x).sigmoid())), "output", ".mlp.1", "QuickGELU"),
    "flag": (put("self_attention.batch_first", False), "output", ".self_attention", "batch_first is False"),
    "rate": (
        put("self_attention.dropout", 0.2),
        "output",
        ".self_attention",
        "rate is 0.2 in `mine`, and 0.1",
    ),
    "more dropout": (put("mlp.2.p", 0.05), "output", ".mlp.2", "rate is 0.05 in `mine`, and 0 "),
    "residual": (rewrite("", residuals(second=torch.zeros_like)), "output", "", ""),
    "no norm": (put("ln_2", nn.Identity()), "output", "", "missing `stock`'s"),
    "skipped norm": (rewrite("", lambda self, x: x + self.mlp(x)), "output", "", "never uses"),
    "detached residual": (rewrite("", residuals(first=torch.detach)), "gradient", "", "detached"),
    "backward": (put("mlp.2", Applying(Doubling.apply)), "gradient", ".mlp.2", "2 times"),
    "no graph": (put("mlp.2", Applying(torch.detach)), "gradient", ".mlp.2", "detached"),
    "no_grad": (rewrite("mlp", torch.no_grad()(nn.Sequential.forward)), "gradient", ".mlp", "no_grad"),
    "nan": (put("mlp.2", Applying(torch.sqrt)), "output", ".mlp.2", "NaN"),
    "raises": (put("mlp.2", Applying(lambda x: x.view(7, -1))), "error", ".mlp.2", ""),
    "backward raises": (put("mlp.1", Applying(overwritten_sigmoid)), "error", ".mlp.1", ""),
    "noise": (put("mlp.2", Applying(lambda x: x + torch.randn_like(x))), "randomness", ".mlp.2", ""),
    "rand": (
        put("mlp.2", Applying(lambda x: x * (torch.rand_like(x) > 0.1))),
        "randomness",
        ".mlp.2",
        "by hand",
    ),
    "batch mean": (put("mlp.2", Applying(lambda x: x - x.mean(0))), "mixing", ".mlp.2", "batch axis"),
}


@pytest.mark.parametrize(
    "fault", slow_except(IN_ONE_BLOCK, "eps", "relu", "rate", "residual", "backward", "nan", "raises")
)
def test_a_fault_in_one_block_is_placed_there(fault):
    plant, kind, module, cause = IN_ONE_BLOCK[fault]
    plant(block(mine := vit(), 1))
    report = diff_models(vit(), mine, IMAGES)
    assert report.first == found(report)[kind].module == LAST + module
    assert cause in found(report)[kind].cause


@pytest.mark.parametrize("fused", slow_except([True, False], False))
def test_a_scale_that_is_one_percent_off_behind_a_tiny_layer_scale(fused):
    stock, mine = timm_vit(init_values=1e-6), timm_vit(init_values=1e-6)
    for layer in stock.blocks:
        layer.attn.fused_attn = fused
    mine.blocks[1].attn.fused_attn, mine.blocks[1].attn.scale = False, 1.01 * 8**-0.5
    report = diff_models(stock, mine, IMAGES)
    assert report.first == "blocks.1.attn"
    assert "1.01 times" in found(report)["output"].cause


def test_across_libraries_a_wrong_number_of_heads():
    report = diff_models(vit(attention_dropout=0.0), timm_vit(num_heads=2), IMAGES, init=False)
    assert report.first == "blocks.0.attn"
    assert "heads is 2" in found(report)["output"].cause


def test_an_eps_is_reported_once_and_in_both_modes():
    block(mine := vit(), 1).ln_2.eps = 1e-5
    (difference,) = diff_models(vit(), mine, IMAGES).differences
    assert difference.finding.startswith("In eval and train mode, ")


def test_a_mistake_that_check_knows_is_named_too():
    def model(diagonal):
        mask = torch.ones(5, 5, dtype=torch.bool).tril(diagonal) if diagonal else None
        attend = Applying(lambda x: F.scaled_dot_product_attention(x, x, x, mask, is_causal=mask is None))
        return nn.Sequential(nn.Linear(8, 8), attend)

    assert "off by one" in found(diff_models(model(0), model(1), torch.randn(2, 3, 5, 8)))["output"].cause


def test_a_wrong_drop_path_rate():
    report = diff_models(timm_vit(drop_path_rate=0.1), timm_vit(drop_path_rate=0.2), IMAGES)
    assert report.first == "blocks.1.drop_path1"
    assert found(report)["output"].finding.startswith("In train mode")
    assert "0.2 in `mine`, and 0.1" in found(report)["output"].cause


def test_a_swapped_backend_is_blamed_on_its_site():
    mine = swap_attention(timm_vit(), lambda q, k, v: masked_safe(q, k, v, scale=1.0), sites=[1])
    report = diff_models(swap_attention(timm_vit(), masked_safe), mine, IMAGES)
    assert report.first == "blocks.1.attn"
    assert "scale is missing" in found(report)["output"].cause


def test_a_fault_shows_in_models_of_half_precision():
    mine = with_copied_attention(vit(), "no_scale").bfloat16()
    report = diff_models(vit().bfloat16(), mine, IMAGES.bfloat16())
    assert "scale is missing" in found(report)["output"].cause


def test_frozen_reshaped_and_reused_parameters():
    mine = vit(num_classes=5)
    mine.encoder.pos_embedding.requires_grad_(False)
    block(mine, 1).mlp = block(mine, 0).mlp
    report = diff_models(vit(), mine, IMAGES)
    assert found(report)["frozen"].parameters == ("encoder.pos_embedding",)
    causes = " ".join(difference.cause for difference in report.differences if difference.kind == "missing")
    assert "a layer is reused" in causes
    assert "(10, 32), but (5, 32)" in causes


def test_modules_in_a_plain_list_are_found_and_left_alone():
    stock, mine = (nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in range(2))
    mine.hidden = [last := mine.pop(1)]
    forward_of(mine, lambda self, x: self.hidden[0](self[0](x)))
    report = diff_models(stock, mine, torch.randn(2, 4))
    assert "nn.ModuleList" in found(report)["frozen"].cause
    assert last.weight.grad is None


def test_a_batch_norm_with_another_momentum_or_no_statistics():
    def model(**options):
        return nn.Sequential(nn.Conv2d(3, 4, 4), nn.BatchNorm2d(4, **options), nn.ReLU(inplace=True))

    assert "momentum is 0.9" in found(diff_models(model(), model(momentum=0.9), IMAGES))["setting"].finding
    assert found(diff_models(model(), model(track_running_stats=False), IMAGES))["mixing"].module == "1"


@pytest.mark.slow
def test_a_wrong_table_in_a_buffer_is_not_copied_over():
    stock = timm.create_model(
        "swin_tiny_patch4_window7_224", img_size=16, embed_dim=8, depths=(2,), num_heads=(2,), window_size=2
    )
    mine = copy.deepcopy(stock)
    mine.layers[0].blocks[1].attn.relative_position_index.zero_()
    report = diff_models(stock, mine, IMAGES)
    assert report.first == "layers.0.blocks.1.attn"
    assert "relative_position_index" in found(report)["output"].cause


@pytest.mark.slow
def test_the_worked_example_at_full_size():
    from torchvision.models import vit_b_16

    stock, images = vit_b_16(attention_dropout=0.1), torch.randn(2, 3, 224, 224)
    assert diff_models(stock, with_copied_attention(vit_b_16(attention_dropout=0.1)), images).ok
    report = diff_models(stock, with_copied_attention(copy.deepcopy(stock), *list(FAULTS)[:3]), images)
    assert found(report).keys() == {"initialisation", "randomness", "output", "mixing"}
    assert report.first == f"{FIRST}.self_attention"
