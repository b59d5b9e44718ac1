import copy
import functools
import pickle
import subprocess
import sys

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from vitmask import swap_attention
from vitmask.attention import attention_sites, masked_safe, reference, sdpa
from vitmask.errors import AttentionError

SMALL = {"img_size": 32, "depth": 2, "embed_dim": 48, "num_heads": 2, "num_classes": 5}


class Counting:
    def __init__(self):
        self.calls = 0

    def __call__(self, *args, **kwargs):
        self.calls += 1
        return masked_safe(*args, **kwargs)


def doubled(query, key, value, attn_mask=None):
    return 2 * F.scaled_dot_product_attention(query, key, value, attn_mask)


def tiny_vit(name="vit_tiny_patch16_224", **args):
    return timm.create_model(name, **SMALL | args)


def torchvision_vit():
    model = torchvision.models.VisionTransformer(32, 16, 2, 2, 16, 32, num_classes=5)
    nn.init.normal_(model.heads.head.weight)
    return model


def hugging_face_vit(**args):
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    return ViTForImageClassification(ViTConfig(image_size=32, **sizes, **args))


def hugging_face_siglip():
    from transformers import SiglipVisionConfig, SiglipVisionModel

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    return SiglipVisionModel(SiglipVisionConfig(image_size=32, **sizes))


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True), 2)


FAMILIES = {
    "vit": (tiny_vit, 2),
    "deit": (lambda: tiny_vit("deit_tiny_distilled_patch16_224"), 2),
    "deit3": (lambda: tiny_vit("deit3_small_patch16_224"), 2),
    "parallel": (lambda: tiny_vit("vit_base_patch16_xp_224"), 2),
    "eva02": (lambda: tiny_vit("eva02_tiny_patch14_224", patch_size=16), 2),
    "beit": (lambda: tiny_vit("beit_base_patch16_224"), 2),
    "dinov2": (lambda: tiny_vit("vit_small_patch14_dinov2", patch_size=16), 2),
    "dinov3": (lambda: tiny_vit("vit_small_patch16_dinov3"), 2),
    "siglip": (lambda: tiny_vit("vit_base_patch16_siglip_224"), 3),
    "naflex": (lambda: tiny_vit("naflexvit_base_patch16_map"), 3),
    "swin": (
        lambda: timm.models.SwinTransformer(32, embed_dim=12, depths=(2,), num_heads=(2,), window_size=4),
        2,
    ),
    "torchvision": (torchvision_vit, 2),
    "hugging face": (hugging_face_vit, 2),
    "hugging face siglip": (hugging_face_siglip, 3),
}


def logits(model, images):
    torch.manual_seed(0)
    output = model(images)
    return getattr(output, "logits", getattr(output, "pooler_output", output))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("training", [True, False])
def test_every_site_is_reached_and_the_result_is_kept(family, training):
    build, sites = FAMILIES[family]
    model, images, backend = build().train(training), torch.randn(2, 3, 32, 32), Counting()
    keys = list(model.state_dict())
    with torch.set_grad_enabled(training):
        before = logits(model, images)
        assert swap_attention(model, backend) is model
        torch.testing.assert_close(logits(model, images), before, atol=1e-5, rtol=1e-4)
    assert backend.calls == len(attention_sites(model)) == sites
    assert list(model.state_dict()) == keys


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("training", [True, False])
def test_transformer_encoder_leaves_its_fused_path(training):
    model, backend, tokens = encoder().train(training), Counting(), torch.randn(2, 5, 16)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.set_grad_enabled(training):
        before = model(tokens, src_key_padding_mask=padding)
        after = swap_attention(model, backend)(tokens, src_key_padding_mask=padding)
    assert backend.calls == 2
    torch.testing.assert_close(after[~padding], before[~padding])


def test_checkpointing_recomputes_with_the_backend():
    model, images = swap_attention(tiny_vit(), doubled), torch.randn(2, 3, 32, 32)
    plain = torch.autograd.grad(model(images).sum(), list(model.parameters()))
    model.set_grad_checkpointing()
    torch.testing.assert_close(torch.autograd.grad(model(images).sum(), list(model.parameters())), plain)


@pytest.mark.parametrize(
    ("build", "backend", "checkpointing"),
    [
        (tiny_vit, sdpa, False),
        (tiny_vit, reference, False),
        (tiny_vit, masked_safe, True),
        (tiny_vit, doubled, False),
        (torchvision_vit, doubled, False),
    ],
)
def test_compiles_without_a_graph_break(build, backend, checkpointing):
    torch.compiler.reset()
    model, images = swap_attention(build(), backend), torch.randn(2, 3, 32, 32)
    if checkpointing:
        model.set_grad_checkpointing()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    outputs = [forward(images) for forward in (model, compiled)]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), list(model.parameters())) for out in outputs))


def test_compiled_code_notices_a_swap():
    torch.compiler.reset()
    model, images = swap_attention(tiny_vit(), sdpa), torch.randn(2, 3, 32, 32)
    compiled = torch.compile(model, backend="eager")
    compiled(images)
    swap_attention(model, doubled)
    torch.testing.assert_close(compiled(images), model(images))


@pytest.mark.parametrize("build", [tiny_vit, torchvision_vit])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_keep_the_backend_and_go_their_own_way(build, duplicate):
    model, images = build(), torch.randn(2, 3, 32, 32)
    stock = model(images)
    swapped = swap_attention(model, doubled)(images)
    twin = duplicate(model)
    for parameter in model.parameters():
        parameter.detach().zero_()
    assert torch.equal(twin(images), swapped)
    assert not torch.allclose(swapped, stock)
    assert torch.equal(swap_attention(twin, sdpa)(images), stock)


def test_other_models_are_left_alone_even_after_an_error():
    def broken(query, key, value):
        raise ZeroDivisionError

    other, images = tiny_vit(), torch.randn(2, 3, 32, 32)
    before = other(images)
    with pytest.raises(ZeroDivisionError):
        swap_attention(tiny_vit(), broken)(images)
    assert torch.equal(other(images), before)


def attend(x):
    return F.scaled_dot_product_attention(x, x, value=x)


class ThroughAHelper(nn.Module):
    def forward(self, x):
        return self.mix(x)

    def mix(self, x):
        return attend(x)


class AroundAnother(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = ThroughAHelper()

    def forward(self, x):
        return attend(self.inner(x))


def test_own_modules_are_found_and_nested_sites_apply_the_backend_once():
    model, x = swap_attention(AroundAnother(), doubled), torch.randn(1, 2, 3, 4)
    assert attention_sites(model) == ["", "inner"]
    assert torch.equal(model(x), 2 * attend(2 * attend(x)))


def test_a_needed_argument_is_never_dropped():
    model = swap_attention(tiny_vit(attn_drop_rate=0.1), doubled)
    model.eval()(torch.randn(1, 3, 32, 32))
    with pytest.raises(AttentionError, match=r"needs `dropout_p`, but doubled\(\) does not take it"):
        model.train()(torch.randn(1, 3, 32, 32))


def test_an_argument_bound_by_the_user_is_kept():
    model, images = tiny_vit(), torch.randn(2, 3, 32, 32)
    bound = swap_attention(model, functools.partial(sdpa, scale=5.0))(images)
    assert torch.equal(bound, swap_attention(model, lambda q, k, v: sdpa(q, k, v, scale=5.0))(images))


def test_attention_out_of_reach_is_an_error():
    with pytest.raises(AttentionError, match="none of its modules calls"):
        swap_attention(nn.Linear(2, 2), sdpa)
    with pytest.raises(AttentionError, match=r"whole name .* a pattern or an index chooses only among"):
        swap_attention(nn.Linear(2, 2), sdpa, sites=["*"])
    cait = swap_attention(timm.models.Cait(32, embed_dim=16, depth=1, num_heads=2), sdpa)
    with pytest.raises(AttentionError, match=r"blocks.0.attn \(TalkingHeadAttn\) is not .* `linear`"):
        cait(torch.randn(1, 3, 32, 32))


class Mixer(nn.Module):
    def forward(self, x):
        return torch.einsum("...ij,...je->...ie", self.weights(x), x)

    def weights(self, x):
        return F.softmax(x @ x.mT, -1)


class WithLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.queries, self.attend = (
            nn.Parameter(torch.randn(3, 4)),
            nn.Sequential(nn.Softmax(-1), nn.Dropout()),
        )

    def forward(self, x):
        return self.attend(self.queries @ x.mT) @ x


class RouterWithAttentionInItsName(nn.Module):
    def forward(self, x):
        return x.softmax(-1) @ x


def test_attention_by_hand_is_known_by_what_it_computes():
    model = nn.Sequential(ThroughAHelper(), RouterWithAttentionInItsName(), Mixer(), WithLayers())
    assert attention_sites(swap_attention(model, sdpa)) == ["0", "2", "3"]
    assert model(torch.randn(2, 4, 4)).shape == (2, 3, 4)


def test_the_library_imports_without_the_training_stack():
    code = (
        "import sys; from vitmask import check_attention, gradient_report, masked_softmax, swap_attention;"
        "print([name for name in ('lightning', 'hydra', 'wandb', 'timm') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
