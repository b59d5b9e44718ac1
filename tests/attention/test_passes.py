"""Ideas that need more than one call: shared state, extra losses, progress, stacks and whole modules."""

import copy
import gc
import itertools
import pickle
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.attention.test_swap import encoder, hugging_face_vit, logits, tiny_vit, torchvision_vit
from vitmask import extra_loss, set_progress, swap_attention
from vitmask.attention import masked_safe, sdpa, variants
from vitmask.errors import AttentionError

IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


class ValueMix(nn.Module):
    variant = True

    def __init__(self, site, inner):
        super().__init__()
        self.inner = inner

    def forward(self, query, key, value, attn_mask=None, context=None):
        earlier = context.shared.setdefault("values", [])
        mixed = torch.lerp(value, sum(earlier) / len(earlier), 0.5 * context.progress) if earlier else value
        earlier.append(value)
        context.add_loss("size", value.square().mean())
        return self.inner(query, key, mixed, attn_mask)


def mixing_by_hand(stock, images, progress):
    """The loss of `ValueMix`, with no part of vitmask."""
    x, values, size = stock._pos_embed(stock.patch_embed(images)), [], 0
    for block in stock.blocks:
        query, key, value = block.attn.qkv(block.norm1(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = torch.lerp(value, torch.stack(values).mean(0), progress / 2) if values else value
        values, size = [*values, value], size + value.square().mean()
        x = x + block.attn.proj(F.scaled_dot_product_attention(query, key, mixed).transpose(1, 2).flatten(2))
        x = x + block.mlp(block.norm2(x))
    return stock.forward_head(stock.norm(x)).square().sum() + size


def gradients(loss, model):
    return torch.autograd.grad(loss, list(model.parameters()))


@pytest.fixture
def models():
    stock = tiny_vit(depth=3)
    return stock, swap_attention(copy.deepcopy(stock), ValueMix)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_shared_values_extra_losses_and_progress_give_the_right_gradients(models, checkpointing, compiled):
    (stock, model), graphs = models, []
    model.set_grad_checkpointing(checkpointing)
    torch.compiler.reset()

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    run = torch.compile(model, backend=counting, fullgraph=True) if compiled else model
    if compiled and checkpointing and torch.__version__ < "2.14":
        with pytest.raises(AttentionError, match="Upgrade torch"):
            run(IMAGES)
        return
    for step in range(3):
        set_progress(run, step, 4)
        loss, expected = run(IMAGES).square().sum() + extra_loss(run), mixing_by_hand(stock, IMAGES, step / 4)
        torch.testing.assert_close((loss, gradients(loss, model)), (expected, gradients(expected, stock)))
    assert len(graphs) == compiled


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("whole", [True, False])
def test_each_of_several_passes_has_its_own_share(models, checkpointing, whole):
    (stock, model), batches = models, [IMAGES, -IMAGES[:1]]
    model.set_grad_checkpointing(checkpointing)
    set_progress(model, 1, 1)
    loss = sum(
        (model if whole else model.forward)(batch).square().sum() + extra_loss(model) for batch in batches
    )
    expected = sum(mixing_by_hand(stock, batch, 1) for batch in batches)
    torch.testing.assert_close(gradients(loss, model), gradients(expected, stock))


def test_frozen_sites_are_recomputed_with_what_they_found(models):
    stock, model = models
    set_progress(model, 1, 1)
    model.set_grad_checkpointing()
    model(IMAGES).sum().backward()
    for each in models:
        each.requires_grad_(False).blocks[1].mlp.requires_grad_(True)
    losses = model(-IMAGES).square().sum() + extra_loss(model), mixing_by_hand(stock, -IMAGES, 1)
    weights = (each.blocks[1].mlp.fc1.weight for each in (model, stock))
    torch.testing.assert_close(*map(torch.autograd.grad, losses, weights))


class TwoCalls(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, F.scaled_dot_product_attention(x, x, x.sin()))


def test_two_calls_of_one_module_are_told_apart():
    def previous(query, key, value, context):
        before, context.shared["value"] = context.shared.get("value", value), value
        return sdpa(query, key, value * before)

    model, x = swap_attention(nn.Sequential(TwoCalls(), TwoCalls()), previous), torch.randn(1, 2, 3, 4)
    expected = torch.autograd.grad(model(x.requires_grad_()).sum(), x)
    output = checkpoint(model[1], checkpoint(model[0], x, use_reentrant=False), use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(output.sum(), x), expected)


def test_reentrant_checkpointing_is_refused(models, monkeypatch):
    monkeypatch.setattr("timm.layers.config._USE_REENTRANT_CKPT", True)
    models[1].set_grad_checkpointing()
    with pytest.raises(AttentionError, match="use_reentrant=False"):
        models[1](IMAGES).sum().backward()


def test_compiled_blocks_share_and_are_refused_inside_a_checkpoint(models):
    (stock, model), _ = models, torch.compiler.reset()
    set_progress(model, 1, 1)
    for block in model.blocks:
        block.compile(backend="eager")
    loss, expected = model(IMAGES).square().sum() + extra_loss(model), mixing_by_hand(stock, IMAGES, 1)
    torch.testing.assert_close(gradients(loss, model), gradients(expected, stock))
    model.set_grad_checkpointing()
    with pytest.raises(AttentionError, match="Compile the whole model"):
        model(IMAGES).sum().backward()


def test_a_layer_that_runs_twice_stays_in_one_pass():
    seen = []
    model = tiny_vit(depth=1)
    model.blocks.append(model.blocks[0])

    def counting(query, key, value, context):
        context.shared["calls"] = context.shared.get("calls", 0) + 1
        seen.append((context.shared["calls"], context.step, context.progress))
        return value

    swap_attention(model, counting)(IMAGES)
    set_progress(model, 3, 12)
    model(IMAGES)
    assert seen == [(1, 0, 0), (2, 0, 0), (1, 3, 0.25), (2, 3, 0.25)]
    assert extra_loss(model) == 0


def test_what_was_shared_is_freed_with_its_pass():
    kept = []

    def sharing(query, key, value, context):
        kept.append(weakref.ref(context.shared.setdefault("first", value.clone())))
        return sdpa(query, key, value)

    model = swap_attention(tiny_vit(), sharing)
    gc.disable()
    try:
        model(IMAGES).sum().backward()
        assert [ref() for ref in kept] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_keeps_the_progress_and_has_passes_of_its_own(models, duplicate):
    set_progress(model := models[1], 1, 2)
    expected, loss = model(IMAGES), extra_loss(model)
    twin = duplicate(model)
    assert torch.equal(twin(IMAGES), expected)
    twin(-IMAGES)
    assert extra_loss(model) == loss != extra_loss(twin)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("lr", torch.ones(()), "another name"), ("mine", torch.ones(2), "its mean")],
)
def test_a_loss_that_cannot_be_added_is_refused(name, value, message):
    with pytest.raises(AttentionError, match=message):
        swap_attention(tiny_vit(), lambda q, k, v, context: context.add_loss(name, value))(IMAGES)


def test_the_left_backend_wraps_the_right_one():
    model = swap_attention(tiny_vit(), partial(variants.Rope, inner=variants.Gated))
    stack, tokens = model.blocks[0].attn.attention_backend, torch.randn(2, 5, 48)
    assert list(stack.state_dict()) == ["inner.backend.gate.weight"]
    alone, gate = swap_attention(copy.deepcopy(model), variants.Rope), stack.inner.backend.gate
    for each in (model, alone):
        each.blocks[0].attn.proj = nn.Identity()
    torch.testing.assert_close(
        model.blocks[0].attn(tokens), alone.blocks[0].attn(tokens) * gate(tokens).sigmoid()
    )


WRAPPERS = [name for name in variants.__all__ if name not in ("Sigmoid", "Linear")]


@pytest.mark.parametrize("outer", WRAPPERS)
def test_every_variant_that_keeps_the_softmax_wraps_every_other(outer):
    for inner in set(variants.__all__) - {outer}:
        stack = partial(getattr(variants, outer), inner=getattr(variants, inner))
        model = swap_attention(tiny_vit(embed_dim=16, patch_size=8), stack)
        assert all(each.isfinite().all() for each in gradients(model(IMAGES).square().sum(), model)), inner


@pytest.mark.parametrize("outer", WRAPPERS)
def test_wrapping_plain_attention_changes_nothing(outer):
    stock, outputs = tiny_vit(patch_size=8), []
    for inner in (masked_safe, sdpa):
        torch.manual_seed(0)
        outputs.append(
            swap_attention(copy.deepcopy(stock), partial(getattr(variants, outer), inner=inner))(IMAGES)
        )
    torch.testing.assert_close(*outputs)


def test_a_stack_of_three_compiles_without_a_graph_break():
    torch.compiler.reset()
    stack = partial(variants.Rope, inner=partial(variants.ValueResidual, inner=variants.Gated))
    model = swap_attention(tiny_vit(), stack)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(*(gradients(run(IMAGES).sum(), model) for run in (compiled, model)))


class OneKeyHead(nn.Module):
    whole_module = True

    def __init__(self, site):
        super().__init__()
        self.heads, self.query = site.heads, nn.Linear(site.dim, site.dim)
        self.key_value = nn.Linear(site.dim, 2 * site.head_dim)

    def forward(self, x, attn_mask=None):
        query = self.query(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        key, value = self.key_value(x)[:, None].chunk(2, -1)
        return sdpa(query, key, value, attn_mask, enable_gqa=True).transpose(1, 2).flatten(2)


@pytest.mark.parametrize("build", [tiny_vit, torchvision_vit, hugging_face_vit])
def test_a_whole_module_leaves_no_unused_parameter(build):
    model = swap_attention(build(), OneKeyHead)
    assert not [key for key in model.state_dict() if "qkv" in key or "in_proj" in key or "q_proj" in key]
    assert all(each is not None for each in gradients(logits(model, IMAGES).sum(), model))
    with torch.no_grad():
        assert logits(model.eval(), IMAGES).isfinite().all()
    with pytest.raises(AttentionError, match="lost its projections"):
        swap_attention(model, sdpa)


def test_a_whole_module_computes_what_it_would_in_the_modules_place():
    model = swap_attention(tiny_vit(), OneKeyHead)
    plain = copy.deepcopy(model)
    for block in plain.blocks:
        own = block.attn.attention_backend
        block.attn = own
        own.forward = lambda x, own=own, **options: OneKeyHead.forward(own, x)
    torch.compiler.reset()
    model.set_grad_checkpointing()
    for run in (model, torch.compile(model, backend="aot_eager", fullgraph=True)):
        torch.testing.assert_close(gradients(run(IMAGES).sum(), model), gradients(plain(IMAGES).sum(), plain))


@pytest.mark.parametrize(("batch_first", "training"), list(itertools.product([True, False], repeat=2)))
def test_a_whole_module_gets_multi_head_attentions_masks_in_sdpas_terms(batch_first, training):
    model, tokens = swap_attention(encoder(), OneKeyHead).train(training), torch.randn(1, 5, 16)
    for layer in model.layers:
        layer.self_attn.batch_first = layer.self_attn.attention_route.shell.batch_first = batch_first
    arranged = (lambda x: x) if batch_first else (lambda x: x.transpose(0, 1))
    with torch.set_grad_enabled(training):
        padded = arranged(model(arranged(tokens), src_key_padding_mask=(torch.arange(5) >= 3)[None]))
        torch.testing.assert_close(padded[:, :3], arranged(model(arranged(tokens[:, :3]))))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("eva02_tiny_patch14_224", {"patch_size": 16}, "also given `rope`"),
        ("vit_base_patch16_xp_224", {}, "MLP"),
    ],
)
def test_a_whole_module_never_drops_part_of_the_model(name, options, message):
    with pytest.raises(AttentionError, match=message):
        swap_attention(tiny_vit(name, **options), OneKeyHead)(IMAGES)


class PreNormed(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads, self.norm, self.to_qkv = 2, nn.LayerNorm(16), nn.Linear(16, 96)

    def forward(self, x):
        heads = self.to_qkv(self.norm(x)).view(1, -1, 2, 48).transpose(1, 2)
        return F.scaled_dot_product_attention(*heads.chunk(3, -1))


class AnyTuple(nn.Module):
    def forward(self, x, both=False):
        output = F.scaled_dot_product_attention(x, x, x)
        outputs = (output, None) if both else (output,)
        return outputs  # noqa: RET504


def test_the_head_width_is_read_from_the_projection():
    assert swap_attention(PreNormed(), variants.QKNorm)(torch.randn(1, 5, 16)).shape == (1, 2, 5, 16)


@pytest.mark.parametrize(("module", "message"), [(PreNormed, "norm of its input"), (AnyTuple, "any length")])
def test_a_module_that_a_whole_one_cannot_stand_in_for_is_refused(module, message):
    class Identity(nn.Identity):
        whole_module = True

    with pytest.raises(AttentionError, match=message):
        swap_attention(module(), Identity())
