"""`diff_models` passes a right copy however it is written, changes neither model, and refuses bad input."""

import copy
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from examples.copied_attention import with_copied_attention
from tests.numerics.twins import (
    IMAGES,
    Applying,
    ByHeads,
    Flat,
    Matrices,
    Unnamed,
    block,
    forward_of,
    timm_vit,
    vit,
)
from vitmask import diff_models, swap_attention
from vitmask.attention import masked_safe, reference, variants
from vitmask.errors import VitmaskError


def clean(stock, mine, images=IMAGES, **options):
    report = diff_models(stock, mine, images, **options)
    assert report.ok, str(report)
    assert report.first is None
    assert "not compared" not in str(report)
    assert max(map(len, str(report).splitlines())) <= 80
    return report


def test_a_right_copy_by_hand_says_how_it_was_matched():
    report = clean(vit(dropout=0.1), with_copied_attention(vit(dropout=0.1)))
    assert str(report).startswith("No difference")
    assert "24 by name" in report.matching
    assert "12 by order and shape, split from" in report.matching
    site = "encoder.layers.encoder_layer_1.self_attention"
    assert report.matches[f"{site}.k.bias"] == (f"{site}.in_proj_bias",)
    assert "fused from" in clean(with_copied_attention(vit()), vit()).matching


@pytest.mark.parametrize("attention", [ByHeads, Unnamed, Matrices])
def test_attention_written_in_other_ways(attention):
    mine = vit()
    for layer in mine.encoder.layers:
        layer.self_attention = attention()
    assert "float64" in str(clean(vit(attention_dropout=0.0), mine, init=False))


@pytest.mark.slow
def test_models_whose_modules_have_no_counterparts():
    stock = vit(attention_dropout=0.0)
    clean(stock, timm_vit(), init=False)
    clean(stock, Flat(), init=False)
    report = diff_models(stock, Flat(scale=1.0), IMAGES, init=False)
    assert report.first == ""
    assert "scale is missing" in report.differences[0].cause
    assert diff_models(Flat(scale=1.0), timm_vit(), IMAGES, init=False).first == "blocks.0.attn"


def test_a_name_that_means_another_layer():
    stock = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    mine = nn.Sequential(
        nn.Identity(), nn.Identity(), nn.Linear(8, 8), nn.Identity(), *copy.deepcopy(stock)[2:]
    )
    assert clean(stock, mine, torch.randn(2, 8)).matches["2.weight"] == ("0.weight",)


@pytest.mark.slow
def test_hugging_face_with_keywords_and_output_objects():
    from transformers import BatchFeature, ViTConfig, ViTForImageClassification

    def model(implementation):
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
        config = ViTConfig(image_size=16, patch_size=4, num_labels=10, layer_norm_eps=1e-6, **sizes)
        config._attn_implementation = implementation
        return ViTForImageClassification(config)

    clean(
        model("sdpa"), model("eager"), BatchFeature({"pixel_values": IMAGES, "labels": torch.tensor([1, 2])})
    )
    clean(model("eager"), timm_vit(), {"pixel_values": IMAGES}, init=False)


def test_several_arguments_with_the_tokens_first():
    x, padding = torch.randn(5, 3, 8), torch.arange(5) >= torch.tensor([[5], [4], [2]])
    stock, mine = nn.MultiheadAttention(8, 2, 0.1), nn.MultiheadAttention(8, 2, 0.1)
    assert "influence" not in str(clean(stock, mine, (x, x, x, padding)))
    forward_of(
        mine, lambda self, query, key, value, **_: nn.MultiheadAttention.forward(self, query, key, value)[0]
    )
    report = diff_models(
        stock, mine, {"query": x, "key": x, "value": x, "key_padding_mask": padding, "need_weights": False}
    )
    assert "mask is ignored" in report.differences[0].cause


def test_tied_weights_token_ids_and_a_dataclass():
    @dataclass
    class Result:
        logits: torch.Tensor

    def model(tied=True):
        layers = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 9, bias=False), Applying(Result))
        if tied:
            layers[1].weight = layers[0].weight
        return layers

    ids = torch.arange(8).view(2, 4)
    clean(model(), model(), ids)
    report = diff_models(model(), model(tied=False), ids)
    assert report.first == "1"
    assert "tied" in report.differences[-1].cause


DROPOUTS = {
    "above": lambda x, p: x * (torch.rand_like(x) > p) / (1 - p),
    "below": lambda x, p: x * (torch.rand(x.shape) < 1 - p) / (1 - p),
    "floor": lambda x, p: x * (1 - p + torch.rand_like(x)).floor() / (1 - p),
    "coin": lambda x, p: x * torch.bernoulli(torch.full_like(x, 1 - p)) / (1 - p),
    "transposed": lambda x, p: F.dropout(x.mT, p).mT,
}


@pytest.mark.parametrize("rate", [0.5, *(pytest.param(rate, marks=pytest.mark.slow) for rate in (0.1, 0.8))])
@pytest.mark.parametrize("way", DROPOUTS)
def test_dropout_that_is_drawn_in_another_way(way, rate):
    def mine(p):
        model = nn.Sequential(nn.Linear(8, 8), nn.Identity())
        forward_of(model[1], lambda self, x: DROPOUTS[way](x, p) if self.training else x)
        return model

    stock, x = nn.Sequential(nn.Linear(8, 8), nn.Dropout(rate)), torch.randn(2, 8)
    clean(stock, mine(rate), x)
    assert diff_models(stock, mine(rate + 0.01), x).first == "1"


def test_chance_that_cannot_be_held_still_is_admitted():
    mine = nn.Sequential(nn.Linear(8, 8), nn.Identity())
    forward_of(mine[1], lambda self, x: x * torch.randint(2, x.shape) * 2 if self.training else x)
    report = diff_models(nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5)), mine, torch.randn(2, 8))
    assert report.ok
    assert "Train mode was not compared" in str(report)


@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_checkpointed_blocks_with_dropout(reentrant):
    mine = vit(dropout=0.1)
    forward_of(
        block(mine, 0), lambda self, x: checkpoint(type(self).forward, self, x, use_reentrant=reentrant)
    )
    clean(vit(dropout=0.1), mine)


@pytest.mark.parametrize("backend", [masked_safe, pytest.param(reference, marks=pytest.mark.slow)])
def test_swapped_models(backend):
    options = {"attn_drop_rate": 0.1, "drop_path_rate": 0.2, "init_values": 1e-5}
    clean(timm_vit(**options), swap_attention(timm_vit(**options), backend))
    clean(swap_attention(vit(), backend), with_copied_attention(vit()))


@pytest.mark.slow
def test_a_variant_with_parameters_and_context():
    clean(*(swap_attention(timm_vit(), variants.RelativeBias) for _ in range(2)))
    report = diff_models(timm_vit(), swap_attention(timm_vit(), variants.RelativeBias), IMAGES)
    assert report.first == "blocks.0.attn"
    assert [difference.kind for difference in report.differences] == ["output", "extra"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)])
def test_half_precision(dtype):
    clean(vit(), with_copied_attention(vit()).to(dtype))
    clean(vit().to(dtype), vit().to(dtype), IMAGES.to(dtype))


def test_a_model_that_runs_only_in_float32():
    mine = with_copied_attention(vit())
    block(mine, 0).mlp[2] = Applying(lambda x: x @ torch.eye(64))
    assert "in float32" in str(clean(vit(), mine))


def test_weights_that_were_not_loaded_are_mentioned():
    mine = copy.deepcopy(stock := vit())
    assert "came with" not in str(clean(stock, mine))
    nn.init.normal_(mine.encoder.pos_embedding, std=0.02)
    assert "but with others in encoder.pos_embedding" in " ".join(clean(stock, mine).notes)


def test_a_large_batch_is_cut_short():
    report = clean(nn.AvgPool2d(8), nn.AvgPool2d(8), torch.randn(5, 3, 224, 224))
    assert "The first 2 images were used." in report.notes


def test_models_that_share_their_modules():
    stock = vit()
    clean(stock, stock)
    clean(stock, nn.Sequential(stock))


def test_neither_model_changes():
    def model():
        layers = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.ReLU(inplace=True), vit(dropout=0.1))
        layers(IMAGES).sum().backward()
        layers[3].encoder.eval()
        layers[3].class_token.requires_grad_(False)
        layers[0].register_forward_hook(
            lambda module, _, output: module.seen.append(random.random() + np.random.rand())
        )
        layers[0].seen, layers[0].kept = [], layers[1].weight * 2
        return layers

    def state():
        tensors = [t for m in models for t in (*m.parameters(), *m.buffers())]
        return (
            [
                (id(t), t.dtype, t.requires_grad, t.tolist(), t.grad is None or t.grad.tolist())
                for t in tensors
            ],
            [
                {k: (id(v), len(v) if isinstance(v, dict | list) else 0) for k, v in vars(m).items()}
                for m in modules
            ],
            (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
            (images.tolist(), images.grad),
        )

    models, images = (model(), model()), IMAGES.clone().requires_grad_()
    modules = [module for model in models for module in model.modules()]
    before = state()
    with torch.inference_mode():
        clean(*models, images)
    with pytest.raises(VitmaskError, match="does not run on this input"):
        diff_models(*models, images[:, :2])
    assert state() == before


@pytest.mark.filterwarnings("ignore:ks_2samp")
@pytest.mark.parametrize("seeds", [1, pytest.param(30, marks=pytest.mark.slow)])
def test_the_same_initialisation_raises_no_alarm(seeds):
    def model():
        host = nn.Linear(1, 1)
        host.layers = nn.ModuleList(nn.Linear(3 * size, size) for size in [1, 2, 3, 5, 8, 16, 40, 100] * 13)
        return host

    for seed in range(seeds):
        torch.manual_seed(seed)
        clean(model(), model(), torch.randn(2, 1))


@pytest.mark.parametrize(
    ("mine", "images", "message"),
    [
        (F.relu, IMAGES, "must be an nn.Module"),
        (nn.LazyLinear(3), IMAGES, "no values yet"),
        (nn.Identity(), IMAGES.numpy(), "no tensor in it"),
        (nn.Identity(), IMAGES[:0], "is empty"),
        (nn.Identity(), IMAGES * torch.nan, "only NaN"),
    ],
)
def test_what_cannot_be_compared_is_refused(mine, images, message):
    with pytest.raises(VitmaskError, match=message):
        diff_models(vit(), mine, images)
