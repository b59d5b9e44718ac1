"""Backends with parameters and context, inside real models."""

import copy
import functools
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import timm.optim
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.attention.own_variants import Tempered, WithoutSite
from tests.attention.test_swap import FAMILIES, encoder, hugging_face_vit, logits, tiny_vit, torchvision_vit
from vitmask import Site, swap_attention
from vitmask.attention import attention_sites, sdpa, variants
from vitmask.errors import AttentionError
from vitmask.models._compat import EmbedsWithoutWaiting
from vitmask.models.native import native_input


def contexts_of(model, run, **options):
    seen = []

    def recorder(query, key, value, attn_mask=None, context=None):
        seen.append((context, query))
        return F.scaled_dot_product_attention(query, key, value, attn_mask)

    run(swap_attention(model, recorder, **options))
    return seen


def at(height, width, **options):
    return lambda model: model(torch.randn(2, 3, height, width), **options)


WIDE = {"img_size": (32, 48), "patch_size": 16}
LAYOUTS = {
    "vit": (lambda: tiny_vit(**WIDE), at(32, 48), 1, (2, 3)),
    "no class token": (lambda: tiny_vit(class_token=False, global_pool="avg"), at(32, 32), 0, (2, 2)),
    "registers": (lambda: tiny_vit("vit_small_patch14_reg4_dinov2", **WIDE), at(32, 48), 5, (2, 3)),
    "another size": (lambda: tiny_vit(dynamic_img_size=True), at(64, 16), 1, (4, 1)),
    "deit": (lambda: tiny_vit("deit_tiny_distilled_patch16_224", **WIDE), at(32, 48), 2, (2, 3)),
    "eva": (lambda: tiny_vit("eva02_tiny_patch14_224", **WIDE), at(32, 48), 1, (2, 3)),
    "dinov3": (lambda: tiny_vit("vit_small_patch16_dinov3"), at(48, 32), 5, (3, 2)),
    "beit": (lambda: tiny_vit("beit_base_patch16_224", **WIDE), at(32, 48), 1, (2, 3)),
    "naflex": (lambda: tiny_vit("naflexvit_base_patch16_gap"), at(16, 48), 4, (1, 3)),
    "torchvision": (torchvision_vit, at(32, 32), 1, (2, 2)),
    "hugging face": (hugging_face_vit, at(32, 48, interpolate_pos_encoding=True), 1, (2, 3)),
}


@pytest.mark.parametrize("family", LAYOUTS)
def test_the_site_and_the_context_describe_the_real_call(family):
    build, run, prefix, (rows, columns) = LAYOUTS[family]
    seen = contexts_of(model := build(), run)
    for index, (context, query) in enumerate(seen):
        site = context.site
        assert (site.name, site.index, site.count) == (attention_sites(model)[index], index, 2)
        assert query.shape == (2, site.heads, prefix + rows * columns, site.head_dim)
        assert context.input.shape == (2, query.shape[2], site.dim)
        assert (context.prefix_tokens, context.grid) == (prefix, (rows, columns))
        assert context.positions.tolist() == [
            [[row, column] for row in range(rows) for column in range(columns)]
        ]
    for variant in (variants.Gated, variants.RelativeBias, variants.Window):
        run(swap_attention(model, variant))


def test_the_input_is_what_the_module_was_given_whichever_axis_comes_first():
    tokens = torch.randn(5, 2, 8)
    ((context, _),) = contexts_of(
        nn.MultiheadAttention(8, 2), lambda m: m(tokens, tokens, tokens, need_weights=False)
    )
    assert torch.equal(context.input, tokens.transpose(0, 1))


def padded(grids):
    coordinates = [torch.cartesian_prod(*map(torch.arange, grid)) for grid in grids]
    patches = [
        torch.randn(len(own), 768, generator=torch.Generator().manual_seed(len(own))) for own in coordinates
    ]
    pad = functools.partial(nn.utils.rnn.pad_sequence, batch_first=True)
    valid = pad([torch.ones(len(own), dtype=torch.bool) for own in coordinates])
    return native_input(pad(patches), pad(coordinates), valid, prefix_tokens=4, mask_queries=True)


@pytest.mark.parametrize("as_the_trainer_builds_it", [False, True])
def test_native_shapes_have_positions_and_no_one_grid(as_the_trainer_builds_it):
    batch, model = padded([(2, 3), (5, 1)]), tiny_vit("naflexvit_base_patch16_gap")
    if as_the_trainer_builds_it:
        model.embeds.__class__ = EmbedsWithoutWaiting
    context, _ = contexts_of(model, lambda model: model(batch))[0]
    assert torch.equal(context.positions, batch["patch_coord"])
    with pytest.raises(AttentionError, match=r"context\.positions"):
        _ = context.grid


@pytest.mark.parametrize("name", variants.__all__)
def test_with_each_variant_an_image_ignores_its_batch_mates_and_padding(name):
    model = swap_attention(tiny_vit("naflexvit_base_patch16_gap", init_values=None), getattr(variants, name))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    grids = [(5, 4), (2, 7), (1, 1)]
    alone = torch.cat([model(padded([grid])) for grid in grids])
    torch.testing.assert_close(model(padded(grids)), alone, atol=1e-4, rtol=1e-4)


def test_what_a_model_cannot_tell_says_how_to_supply_it():
    def run(model):
        model(torch.randn(2, 7, 16))

    context, _ = contexts_of(encoder(), run)[0]
    with pytest.raises(AttentionError, match=r"grid=\(rows, columns\)"):
        _ = context.positions
    context, _ = contexts_of(encoder(), run, grid=(2, 3), prefix_tokens=1)[0]
    assert (context.grid, context.site.grid, context.prefix_tokens) == ((2, 3), (2, 3), 1)
    with pytest.raises(AttentionError, match="patches are dropped"):
        at(32, 32)(swap_attention(tiny_vit(patch_drop_rate=0.5), variants.Window))
    with pytest.raises(AttentionError, match="`num_heads` attribute"):
        _ = Site("attn", 0, 1, None, None, None).heads


@pytest.mark.parametrize("variant", [variants.Window, variants.RelativeBias, variants.Gated])
def test_attention_pooling_is_refused_with_the_remedy(variant):
    model = FAMILIES["siglip"][0]()
    with pytest.raises(AttentionError, match=r"attn_pool.*attention\.sites"):
        at(32, 32)(swap_attention(model, variant))
    at(32, 32)(swap_attention(swap_attention(model, sdpa), variant, sites=["blocks.*"]))


@pytest.mark.parametrize(
    ("sites", "chosen"), [([-2, -1], [10, 11]), (["blocks.1*"], [1, 10, 11]), ([0, "blocks.3"], [0, 3])]
)
def test_sites_are_chosen_by_index_or_pattern(sites, chosen):
    seen = contexts_of(model := tiny_vit(depth=12), at(32, 32), sites=sites)
    assert attention_sites(model) == [f"blocks.{index}.attn" for index in chosen]
    assert [(context.site.index, context.site.count) for context, _ in seen] == [
        (index, 12) for index in chosen
    ]


def test_parameters_join_the_model_and_leave_it_with_the_next_swap():
    model = tiny_vit().double()
    keys, state = set(model.state_dict()), torch.get_rng_state()
    swap_attention(model, functools.partial(Tempered, start=2.0))
    assert torch.equal(torch.get_rng_state(), state)
    added = {name: p for name, p in model.named_parameters() if name not in keys}
    assert list(added) == [f"blocks.{index}.attn.attention_backend.temperature" for index in range(2)]
    model(torch.randn(2, 3, 32, 32).double()).square().sum().backward()
    assert all(p.grad.any() and p.dtype == torch.float64 and p.min() >= 2 for p in added.values())
    assert set(swap_attention(model, variants.Window).state_dict()) == keys

    shared = Tempered(Site("", 0, 1, 2, 24, 48))
    assert len(list(swap_attention(model, shared).parameters())) == len(keys) + 1
    assert not model.eval().blocks[1].attn.attention_backend.training


def test_a_class_that_cannot_be_built_changes_nothing():
    model = tiny_vit()
    with pytest.raises(AttentionError, match="must take that first"):
        swap_attention(model, WithoutSite)
    assert not attention_sites(model)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_parameters_and_a_grid_of_its_own(duplicate):
    model, images = (
        swap_attention(tiny_vit(dynamic_img_size=True), variants.RelativeBias),
        torch.randn(1, 3, 48, 32),
    )
    nn.init.normal_(model.blocks[0].attn.attention_backend.table)
    twin, expected = duplicate(model), model(images)
    nn.init.zeros_(model.blocks[0].attn.attention_backend.table)
    at(32, 32)(model)
    assert torch.equal(twin(images), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_each_of_several_passes_on_its_own_grid(reentrant, monkeypatch):
    monkeypatch.setattr("timm.layers.config._USE_REENTRANT_CKPT", reentrant)
    model = swap_attention(tiny_vit(dynamic_img_size=True), variants.Window)
    crops = [torch.randn(1, 3, 32, 96), torch.randn(1, 3, 96, 32), torch.randn(1, 3, 16, 16)]

    def gradient():
        model.zero_grad()
        sum(model(crop).square().sum() for crop in crops).backward()
        return model.pos_embed.grad

    plain = gradient()
    model.set_grad_checkpointing()
    torch.testing.assert_close(gradient(), plain)


def test_a_backward_pass_in_another_thread_finds_each_grid():
    """As on a GPU. The embedding is checkpointed too."""
    model = swap_attention(tiny_vit(dynamic_img_size=True), variants.Window)
    crops = [torch.randn(1, 3, 32, 96), torch.randn(1, 3, 96, 32)]

    def gradient():
        loss = sum(model(crop).square().sum() for crop in crops)
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(torch.autograd.grad, loss, list(model.parameters())).result()

    plain, embed = gradient(), model.patch_embed.forward
    model.set_grad_checkpointing()
    model.patch_embed.forward = functools.partial(checkpoint, embed, use_reentrant=False, early_stop=False)
    torch.testing.assert_close(gradient(), plain)


@pytest.mark.parametrize(
    ("variant", "checkpointing"), [(variants.Gated, False), (variants.RelativeBias, True)]
)
def test_it_compiles_without_a_graph_break(variant, checkpointing):
    torch.compiler.reset()
    model, images = swap_attention(tiny_vit(depth=1), variant), torch.randn(2, 3, 32, 32)
    model.set_grad_checkpointing(checkpointing)
    outputs = [
        logits(net, images) for net in (torch.compile(model, backend="aot_eager", fullgraph=True), model)
    ]
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), list(model.parameters())) for out in outputs))


class Mixed(nn.Module):
    def __init__(self, site):
        super().__init__()
        self.table, self.gate, self.mix = nn.Parameter(torch.ones(3, 3)), nn.Linear(2, 2), nn.Linear(2, 2)

    def forward(self, query, key, value):
        return value


def test_weight_decay_still_spares_what_an_instance_names():
    model = torchvision_vit()
    model.no_weight_decay = lambda: {"class_token"}
    assert "class_token" in swap_attention(swap_attention(model, Mixed), Mixed).no_weight_decay()


class Choosy(Mixed):
    def no_weight_decay(self):
        return {"mix.weight"}


@pytest.mark.parametrize(
    ("backend", "decayed"), [(Mixed, {"mix.weight", "gate.weight"}), (Choosy, {"table", "gate.weight"})]
)
@pytest.mark.parametrize("layer_decay", [None, 0.5])
def test_weight_decay_spares_all_but_kernels_unless_the_class_says(backend, decayed, layer_decay):
    model = swap_attention(tiny_vit(), backend)
    optimizer = timm.optim.create_optimizer_v2(model, "adamw", weight_decay=0.1, layer_decay=layer_decay)
    groups = {parameter: group for group in optimizer.param_groups for parameter in group["params"]}
    own = dict(model.blocks[0].attn.attention_backend.named_parameters())
    assert {name for name, parameter in own.items() if groups[parameter]["weight_decay"]} == decayed
    assert groups[own["table"]].get("lr_scale") == groups[model.blocks[0].attn.qkv.weight].get("lr_scale")
    assert not groups[model.pos_embed]["weight_decay"]
