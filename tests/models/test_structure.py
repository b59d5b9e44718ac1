"""Layer decay, weight decay and other image sizes, for the models of any library."""

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from timm.layers import resize_rel_pos_bias_table
from torch import nn

from tests.commands import train
from vitmask import swap_attention
from vitmask.attention.variants import RelativeBias
from vitmask.data.factory import open_sample
from vitmask.errors import ConfigError, DataError
from vitmask.models import hugging_face
from vitmask.models.build import build_model, whole_patches_only
from vitmask.models.loading import load_weights, outputs_for_classes
from vitmask.models.structure import Usage, layer_numbers, undecayed
from vitmask.models.weights import Weights
from vitmask.settings import ModelSettings, OptimSettings
from vitmask.training import ViTClassifier
from vitmask.training.optimizer import build_optimizer

IMAGES = torch.randn(2, 3, 32, 32)
SHAPE = {
    "hidden_size": 8,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}


class Own(nn.Module):
    """Defined in another order than it runs, with a bare kernel and positions that look like one."""

    def __init__(self):
        super().__init__()
        self.out, self.where = nn.Parameter(torch.randn(2, 8)), nn.Parameter(torch.randn(16, 8))
        self.layers = nn.ModuleList(
            nn.ModuleList([nn.LayerNorm(8), nn.Sequential(nn.Linear(8, 8), nn.GELU())]) for _ in range(3)
        )
        self.embed = nn.Conv2d(3, 8, 8, 8)

    def forward(self, images):
        x = self.embed(images.to(self.out.dtype)).flatten(2).mT + self.where
        for norm, mlp in self.layers:
            x = x + mlp(norm(x))
        return x.mean(1) @ self.out.T


def usage_of(model):
    with Usage() as usage:
        model(IMAGES)
    return usage


@pytest.mark.parametrize(
    ("build", "layers", "spared"),
    [
        (
            lambda: torchvision.models.VisionTransformer(32, 8, 3, 2, 8, 8),
            ["conv_proj", "layer_0", "layer_1", "layer_2", "heads"],
            {"class_token", "encoder.pos_embedding"},
        ),
        (
            lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**SHAPE)),
            ["embeddings", ".0.", ".1.", ".2.", "classifier"],
            {"vit.embeddings.cls_token", "vit.embeddings.position_embeddings"},
        ),
        (
            lambda: hugging_face.build("transformers/dinov2", SHAPE, 2),
            ["projection", ".0.", ".1.", ".2.", "classifier"],
            {f"dinov2.embeddings.{name}" for name in ("cls_token", "mask_token", "position_embeddings")},
        ),
        (
            lambda: build_model(ModelSettings.parse({"depth": 3, "img_size": 32, "patch_size": 8}), 2),
            ["embed", ".0.", ".1.", ".2.", "head"],
            {"pos_embed"},
        ),
        (Own, ["embed", "layers.0", "layers.1", "layers.2", "out"], {"where"}),
    ],
    ids=["torchvision", "transformers", "a Hub model", "timm", "own"],
)
def test_each_block_gets_its_rate_and_only_kernels_decay(build, layers, spared):
    model = build()
    optimizer = build_optimizer(model, OptimSettings.parse({"layer_decay": 0.5}), usage_of(model))
    groups = {parameter: group for group in optimizer.param_groups for parameter in group["params"]}
    named = dict(model.named_parameters())
    scales = [{groups[named[name]]["lr_scale"] for name in named if layer in name} for layer in layers]
    assert scales == [{1 / 16}, {1 / 8}, {1 / 4}, {1 / 2}, {1}]
    assert {
        name for name, each in named.items() if each.ndim > 1 and not groups[each]["weight_decay"]
    } == spared
    if not isinstance(model, Own):  # a stock Trainer makes no trial pass
        assert {name for name in undecayed(model) if named[name].ndim > 1} == spared


def test_the_blocks_of_stages_count_one_by_one():
    model = torchvision.models.SwinTransformer([4, 4], 8, [2, 2], [1, 1], [4, 4])
    numbers, spared = layer_numbers(model, usage := usage_of(model)), undecayed(model, usage)
    places = ["0.0", "1.0.norm1", "1.1.norm1", "2.norm", "3.0.norm1", "3.1.norm1"]
    assert [numbers[f"features.{place}.weight"] for place in places] == [1, 2, 3, 4, 5, 6]
    assert numbers["head.weight"] == 7
    assert "features.1.0.attn.relative_position_bias_table" in spared
    assert "features.1.0.attn.qkv.weight" not in spared


def test_layer_decay_is_refused_where_there_are_no_blocks():
    with pytest.raises(ConfigError, match="finds no blocks"):
        build_optimizer(
            nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), OptimSettings.parse({"layer_decay": 0.5})
        )


def loaded(design, size, *, native=False, attention=None):
    """A model of that design, and one for another size that has taken its weights."""
    models = [
        build_model(ModelSettings.parse(design), 2),
        build_model(ModelSettings.parse(design | {"img_size": size}), 2, native=native),
    ]
    for model in models if attention else ():
        swap_attention(model, attention)
    for parameter in models[0].parameters():
        nn.init.normal_(parameter, std=0.1)
    load_weights(models[1], Weights("w", models[0].state_dict(), design))
    return models


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize(
    ("old", "new"), [((2, 8), (8, 2)), ((2, 8), (6, 6)), ((4, 4), (2, 8)), ((3, 5), (3, 5))]
)
def test_positions_are_resized_from_the_grid_that_they_were_trained_on(old, new, native):
    design = {"depth": 1, "patch_size": 7, "class_token": True, "img_size": [7 * side for side in old]}
    before, after = loaded(design, [7 * side for side in new], native=native)
    picture = before.pos_embed[:, 1:].unflatten(1, old).permute(0, 3, 1, 2)
    expected = F.interpolate(picture, new, mode="bicubic", antialias=True).flatten(2).mT
    found = after.embeds.pos_embed.flatten(1, 2) if native else after.pos_embed[:, 1:]
    torch.testing.assert_close(found, expected)
    if old == new:
        torch.testing.assert_close(after(images := torch.randn(2, 3, 21, 35)), before(images))


@pytest.mark.parametrize(
    ("name", "family"), [("eva02_tiny_patch14_224", "eva"), ("beit_base_patch16_224", "beit")]
)
def test_other_families_are_resized_as_in_timm(name, family):
    design = {"name": name, "depth": 1, "embed_dim": 24, "num_heads": 2, "patch_size": 8, "img_size": 32}
    before, after = loaded(design, 48)
    expected = getattr(timm.models, family).checkpoint_filter_fn(before.state_dict(), after)
    torch.testing.assert_close(dict(after.state_dict()), expected)


@pytest.mark.parametrize(("old", "new"), [((4, 4), (6, 6)), ((2, 8), (8, 2))])
def test_a_relative_bias_is_resized_as_beits_is(old, new):
    design = {"depth": 1, "img_size": [7 * side for side in old]}
    models = loaded(design, [7 * side for side in new], attention=RelativeBias)
    before, after = (model.blocks[0].attn.attention_backend.table for model in models)
    torch.testing.assert_close(after, resize_rel_pos_bias_table(before, new, after.shape, old))


def test_an_image_size_that_patches_do_not_cover_is_refused(tmp_path, capfd):
    assert not train(tmp_path / "run", "data.image_size=34", expect=1).exists()
    assert "leave out 32% of an image of 34x34. Set data.image_size to 28 or 35." in capfd.readouterr().err
    padding = build_model(
        ModelSettings.parse({"depth": 1, "dynamic_img_size": True, "dynamic_img_pad": True}), 2
    )
    with whole_patches_only(padding):
        assert padding(torch.zeros(1, 3, 34, 34)).shape == (1, 2)


def test_a_stock_trainer_scores_no_classes_on_a_head_that_does_not_know_them():
    model, dataset = build_model(ModelSettings.parse({"depth": 1}), 1000), open_sample()
    assert outputs_for_classes(model, dataset) == range(10)
    with pytest.raises(DataError, match="cannot score them"):
        outputs_for_classes(model, dataset, training=False)


def test_a_model_that_returns_a_tuple_is_told_so():
    with pytest.raises(ConfigError, match=r"returns a tuple. Make its forward return the logits alone"):
        ViTClassifier(nn.AdaptiveMaxPool2d(1, return_indices=True))(IMAGES)
