import pytest
import timm
import torch
import torchvision

from tests.commands import record, train
from vitmask import swap_attention
from vitmask.attention import masked_safe
from vitmask.attention.backends.reference import reference
from vitmask.attention.backends.sdpa import sdpa
from vitmask.attention.variants.gated import Gated
from vitmask.attention.variants.linear import Linear
from vitmask.recording.flops import count_flops
from vitmask.recording.replay import Replay

TOKENS, WIDTH, DEPTH, HEADS = 17, 32, 2, 2
ATTENTION = 4 * TOKENS**2 * WIDTH  # of one block


def by_hand(tokens=TOKENS, width=WIDTH, depth=DEPTH, patch=3 * 8 * 8, prefix=1):
    block = 24 * tokens * width**2 + 4 * tokens**2 * width
    return 2 * (tokens - prefix) * patch * width + depth * block + 2 * width * 10


def vit(fused=True, **options):
    shape = {"img_size": 32, "patch_size": 8, "embed_dim": WIDTH, "depth": DEPTH, "num_heads": HEADS}
    model = timm.models.VisionTransformer(num_classes=10, **shape, **options)
    for block in model.blocks:
        block.attn.fused_attn = fused
    return model


def flops(model, size=32, dtype=torch.float32):
    return count_flops(Replay(model, torch.zeros(1, 3, size, size), model, lambda logits: None, dtype))


def in_numpy(query, key, value):
    scores = torch.from_numpy(query.numpy() @ key.mT.numpy()) / query.shape[-1] ** 0.5
    return torch.from_numpy(scores.softmax(-1).numpy() @ value.numpy())


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("backend", [None, sdpa, masked_safe, reference, in_numpy])
def test_softmax_attention_counts_the_same_however_it_is_computed(backend, fused):
    model = vit(fused)
    if backend:
        swap_attention(model, backend)
    assert flops(model) == by_hand()


def test_torchs_own_attention_module_counts_despite_its_fast_path():
    model = torchvision.models.VisionTransformer(32, 8, DEPTH, HEADS, WIDTH, 4 * WIDTH, num_classes=10)
    assert flops(model) == flops(model, dtype=torch.bfloat16) == by_hand()


def test_a_variant_counts_what_it_computes():
    def around_sdpa(query, key, value):
        return sdpa(query, key, value) + sdpa(key, query, value)

    head = WIDTH // HEADS
    linear, gate = 4 * TOKENS * WIDTH * (head + 1), 2 * TOKENS * WIDTH**2
    for backend, more in ((Linear, linear - ATTENTION), (Gated, gate), (around_sdpa, ATTENTION)):
        swap_attention(model := vit(), backend)
        assert flops(model) == by_hand() + DEPTH * more


def test_deit_small_has_its_published_cost():
    """Swin's paper (arXiv 2103.14030, table 1) gives it 4.6G multiply-adds."""
    with torch.device("meta"):
        model = timm.create_model("deit_small_patch16_224")
    model.to_empty(device="cpu").load_state_dict({k: v.zero_() for k, v in model.state_dict().items()})
    assert round(flops(model, 224) / 2e9, 1) == 4.6


def test_counting_leaves_the_model_and_the_random_state_alone():
    model = vit(drop_rate=0.5, patch_drop_rate=0.5)
    model.blocks[0].eval()
    model.register_forward_pre_hook(lambda _, inputs: inputs[0] + torch.rand(()))
    modes, state = [module.training for module in model.modules()], torch.get_rng_state()
    assert flops(model) == by_hand()
    assert modes == [module.training for module in model.modules()]
    assert torch.equal(state, torch.get_rng_state())
    assert flops(model, size=33) is None


def test_a_run_records_the_flops_of_one_image(tmp_path):
    assert record(train(tmp_path, "trainer.max_steps=1"))["flops"] == by_hand(16, 64, 2, 3 * 7 * 7, prefix=0)
