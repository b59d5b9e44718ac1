"""Each built-in variant against an implementation that shares no code with it."""

import functools
import importlib
import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from tests.attention.harness import qkv, run
from tests.attention.own_variants import alibi, nearby
from tests.attention.test_masked_safe import Allocations
from vitmask import Context, Site, check_attention
from vitmask.attention import flex, variants

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
FLEX, BLOCKWISE = (
    importlib.import_module(f"vitmask.attention.{name}") for name in ("backends.flex", "blockwise")
)
HEADS, WIDTH, GRID, TOKENS = 3, 8, (4, 5), 21
SITE = Site("attn", 2, 4, HEADS, WIDTH, HEADS * WIDTH, GRID)
PADDING = (torch.arange(TOKENS) < torch.tensor([[TOKENS], [16]]))[:, None, None]
ALL = [getattr(variants, name) for name in variants.__all__]
OF_EACH_KIND = (variants.RelativeBias, variants.Linear, variants.ValueResidual)


@pytest.fixture(params=[None, PADDING], ids=["whole", "padded"])
def mask(request):
    return request.param


@pytest.fixture
def tensors():
    return qkv((2, HEADS), TOKENS, TOKENS, WIDTH, dtype=torch.float64, spread=2)


def built(variant, **options):
    module = (variant(SITE, **options) if "__init__" in vars(variant) else variant()).double()
    for parameter in module.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return module


def context(tokens=None):
    return Context(SITE, tokens, prefix_tokens=1, grid=GRID)


def blocked(mask):
    return 0 if mask is None else torch.zeros(mask.shape, dtype=torch.float64).masked_fill(~mask, -torch.inf)


def merged(heads):
    return heads.transpose(1, 2).flatten(2)


def in_flex(tensors, mask, score_mod=None, mask_mod=None):
    def allowed(batch, head, q_idx, kv_idx):
        own = q_idx >= 0 if mask_mod is None else mask_mod(batch, head, q_idx, kv_idx)
        return own if mask is None else own & keys[batch, kv_idx]

    keys = None if mask is None else mask[:, 0, 0]
    return flex_attention(*tensors, score_mod, create_block_mask(allowed, 2, HEADS, TOKENS, TOKENS, "cpu"))


@pytest.mark.parametrize(("heads", "halve_heads", "left"), [(6, True, 3), (6, False, 6), (3, True, 3)])
def test_differential_is_timms(mask, heads, halve_heads, left):
    layers, dim = pytest.importorskip("timm.layers"), 24
    ours = variants.Differential(Site("attn", 2, 4, heads, dim // heads, dim), halve_heads).double()
    theirs = layers.DiffAttention(dim, left, depth=2).double()
    theirs.proj = torch.nn.Identity()
    theirs.lambda_q1.data, theirs.lambda_q2.data = ours.lambda_q.data
    theirs.lambda_k1.data, theirs.lambda_k2.data = ours.lambda_k.data
    theirs.sub_norm.weight.data = torch.nn.init.normal_(ours.norm_weight).data
    tokens = torch.randn(2, TOKENS, dim, dtype=torch.float64)
    query, key, value = theirs.qkv(tokens).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    expected = theirs(tokens, mask)
    torch.testing.assert_close(merged(ours(query, key, value, mask)), expected, atol=1e-5, rtol=1e-5)
    halves = [(query, key)] if ours.pairs_heads else zip(query.chunk(2, -1), key.chunk(2, -1), strict=True)
    maps = [(q @ k.mT / math.sqrt(q.shape[-1]) + blocked(mask)).softmax(-1) for q, k in halves]
    mixed = merged(ours.attention_weights(query, key, maps) @ value).unflatten(-1, (left, -1))
    normed = (theirs.sub_norm(mixed) * (1 - theirs.lambda_init)).flatten(2)
    torch.testing.assert_close(normed, expected, atol=1e-5, rtol=1e-5)


def test_axial_rope_is_timms(tensors, mask):
    layers = pytest.importorskip("timm.layers")
    embedding = layers.RotaryEmbeddingCat(WIDTH, temperature=100, in_pixels=False, grid_indexing="xy")
    expected = rotated_by(embedding.get_embed(GRID), tensors, mask)
    ours = built(variants.Rope)(*tensors, mask, context=context())
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=1e-5)


def test_mixed_rope_is_timms(tensors, mask):
    layers = pytest.importorskip("timm.layers")
    ours, embedding = built(variants.Rope, mixed=True), layers.RotaryEmbeddingMixed(HEADS * WIDTH, 1, HEADS)
    start = variants.Rope(SITE, mixed=True).frequencies
    torch.testing.assert_close(start.norm(dim=1), embedding.freqs[:, 0].norm(dim=0))
    embedding.freqs.data = ours.frequencies.data.flip(1).transpose(0, 1)[:, None].float()
    expected = rotated_by(embedding.get_embed(GRID)[0], tensors, mask)
    torch.testing.assert_close(ours(*tensors, mask, context=context()), expected, atol=1e-5, rtol=1e-5)


def rotated_by(embedding, tensors, mask):
    apply = pytest.importorskip("timm.layers").apply_rot_embed_cat
    query, key = (torch.cat([t[:, :, :1], apply(t[:, :, 1:], embedding.double())], 2) for t in tensors[:2])
    return F.scaled_dot_product_attention(query, key, tensors[2], mask)


def test_ropes_angles_are_exact_under_autocast():
    far = Context(SITE, prefix_tokens=0, positions=torch.tensor([[[0, 0], [1001, 777]]]))
    rope = variants.Rope(SITE, mixed=True, inner=lambda query, *others, **options: query)
    ones = torch.ones(1, HEADS, 2, WIDTH)
    expected = rope(ones, ones, ones, context=far)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(rope(*[ones.bfloat16()] * 3, context=far), expected.bfloat16())


def test_qk_norm_is_timms(mask):
    layers = pytest.importorskip("timm.layers")
    norm = functools.partial(torch.nn.LayerNorm, eps=1e-6)
    ours = built(variants.QKNorm)
    theirs = layers.Attention(HEADS * WIDTH, HEADS, qk_norm=True, norm_layer=norm).double()
    theirs.proj, theirs.q_norm.weight, theirs.k_norm.weight = torch.nn.Identity(), *ours.parameters()
    tokens = torch.randn(2, TOKENS, HEADS * WIDTH, dtype=torch.float64)
    inputs = theirs.qkv(tokens).unflatten(-1, (3, HEADS, WIDTH)).permute(2, 0, 3, 1, 4)
    torch.testing.assert_close(merged(ours(*inputs, mask)), theirs(tokens, mask))


def test_value_residual_is_the_papers_formula(tensors, mask):
    (query, key, first), later, shared = tensors, torch.randn_like(tensors[2]), context()
    weights = (query @ key.mT / math.sqrt(WIDTH) + blocked(mask)).softmax(-1)
    for value in (first, later, -later):
        ours = built(variants.ValueResidual)(query, key, value, mask, context=shared)
        torch.testing.assert_close(ours, weights @ (value + first) / 2)


def test_gated_is_the_papers_formula(tensors, mask):
    ours, tokens = built(variants.Gated), torch.randn(2, TOKENS, HEADS * WIDTH, dtype=torch.float64)
    plain = F.scaled_dot_product_attention(*tensors, mask).transpose(1, 2).flatten(2)
    expected = plain * torch.sigmoid(tokens @ ours.gate.weight.T)
    torch.testing.assert_close(
        ours(*tensors, mask, context=context(tokens)).transpose(1, 2).flatten(2), expected
    )


def test_sinks_are_gpt_osss(tensors, mask):
    gpt_oss = pytest.importorskip("transformers.models.gpt_oss.modeling_gpt_oss")
    ours = built(variants.Sinks)
    module = SimpleNamespace(sinks=ours.sinks, num_key_value_groups=1, training=False)
    expected, _ = gpt_oss.eager_attention_forward(module, *tensors, blocked(mask), WIDTH**-0.5)
    torch.testing.assert_close(ours(*tensors, mask), expected.transpose(1, 2))


def test_relative_bias_is_beits(mask):
    beit = pytest.importorskip("timm.models.beit")
    ours, theirs = (
        built(variants.RelativeBias),
        beit.Attention(HEADS * WIDTH, HEADS, window_size=GRID).double(),
    )
    theirs.proj, theirs.relative_position_bias_table = torch.nn.Identity(), ours.table
    tokens = torch.randn(2, TOKENS, HEADS * WIDTH, dtype=torch.float64)
    inputs = theirs.qkv(tokens).unflatten(-1, (3, HEADS, WIDTH)).permute(2, 0, 3, 1, 4)
    expected = theirs(tokens, shared_rel_pos_bias=None if mask is None else blocked(mask))
    torch.testing.assert_close(ours(*inputs, mask, context=context()).transpose(1, 2).flatten(2), expected)


@pytest.mark.parametrize("size", [1, 3, 5])
def test_window_is_neighbourhood_attention_in_flex(tensors, mask, size):
    def first(place, length):
        return (place - size // 2).clamp(0, max(0, length - size))

    def neighbours(batch, head, q_idx, kv_idx):
        down = (kv_idx - 1) // GRID[1] - first((q_idx - 1) // GRID[1], GRID[0])
        across = (kv_idx - 1) % GRID[1] - first((q_idx - 1) % GRID[1], GRID[1])
        return (q_idx == 0) | (kv_idx == 0) | ((down >= 0) & (down < size) & (across >= 0) & (across < size))

    ours = built(variants.Window, size=size)(*tensors, mask, context=context())
    torch.testing.assert_close(ours, in_flex(tensors, mask, mask_mod=neighbours))


def each_image(formula, tensors, mask):
    """On the live keys of one image at a time, so that no mask is needed."""
    live = [slice(None)] * 2 if mask is None else mask[:, 0, 0]
    return torch.stack(
        [formula(q, k[:, keys], v[:, keys]) for q, k, v, keys in zip(*tensors, live, strict=True)]
    )


def test_sigmoid_is_the_papers_formula(tensors, mask):
    def formula(q, k, v):
        return 1 / (1 + torch.exp(math.log(k.shape[1]) - q @ k.mT / math.sqrt(WIDTH))) @ v

    torch.testing.assert_close(variants.Sigmoid()(*tensors, mask), each_image(formula, tensors, mask))


def test_softcap_is_that_score_mod_in_flex(tensors, mask):
    expected = in_flex(tensors, mask, score_mod=lambda score, *indices: 2 * torch.tanh(score / 2))
    torch.testing.assert_close(built(variants.Softcap, cap=2)(*tensors, mask), expected)


@pytest.mark.parametrize("per_query", [False, True])
def test_linear_is_its_quadratic_form(tensors, mask, per_query):
    def formula(q, k, v):
        weights = (F.elu(q) + 1) @ (F.elu(k) + 1).mT
        return weights / weights.sum(-1, keepdim=True) @ v

    given = mask.expand(-1, -1, TOKENS, -1) if per_query and mask is not None else mask
    torch.testing.assert_close(variants.Linear()(*tensors, given), each_image(formula, tensors, mask))


def test_flex_on_a_cpu_is_flex_attentions_forward_and_has_a_backward(tensors, mask):
    ours = functools.partial(flex, attn_mask=mask, score_mod=alibi, mask_mod=nearby)
    torch.testing.assert_close(ours(*tensors), in_flex(tensors, mask, alibi, nearby))
    assert torch.autograd.gradcheck(ours, [tensor.requires_grad_() for tensor in tensors], fast_mode=True)


@pytest.fixture
def compiled_calls(monkeypatch):
    """Makes `flex` take a GPU's path, with a compiler that changes nothing. Lists the calls that it runs."""

    def backend(graph, inputs):
        return lambda *arguments: calls.append(graph) or graph(*arguments)

    calls = []
    monkeypatch.setattr(FLEX, "kernel_name", lambda query: "flex")
    monkeypatch.setattr(FLEX, "_compiled", functools.cache(FLEX._compiled.__wrapped__))
    compile = torch.compile
    monkeypatch.setattr(FLEX.torch, "compile", lambda fn, **how: compile(fn, **{"backend": backend} | how))
    yield calls
    torch.compiler.reset()


def test_flex_is_always_compiled(tensors, compiled_calls):
    """Past Dynamo's limit too, and where `watch` turns the compiler off for its probes."""
    for mask, stance in ((None, "force_eager"), (PADDING, "default")):
        with torch._dynamo.config.patch(recompile_limit=1), torch.compiler.set_stance(stance):
            ours = flex(*tensors, mask, score_mod=alibi, mask_mod=nearby)
        torch.testing.assert_close(ours, in_flex(tensors, mask, alibi, nearby))
    assert len(compiled_calls) == 2


def test_flex_builds_a_block_mask_again_only_if_it_may_have_changed():
    def within_reach(batch, head, q_idx, kv_idx):
        return (q_idx - kv_idx).abs() <= reach

    def blocks(mask_mod=within_reach):
        return FLEX._block_mask(mask_mod, (2, 3, 300, 300), torch.device("cpu"))

    reach = 3
    assert blocks() is blocks()
    assert blocks().to_dense().tolist() == [[[[1, 1, 0], [1, 1, 1], [0, 1, 1]]]]  # for every image and head
    reach = 300
    assert blocks().to_dense().all()
    reach = torch.tensor(3)
    assert not blocks().to_dense().all()
    reach.data.fill_(300)
    assert blocks().to_dense().all()
    assert blocks(lambda batch, head, q_idx, kv_idx: kv_idx <= 128 * head).to_dense().sum(-1)[
        0, :, 0
    ].tolist() == [1, 2, 3]


@pytest.mark.parametrize("variant", [variants.Sigmoid, variants.Softcap])
@pytest.mark.parametrize("kind", ["none", "padding", "learned"])
def test_blocks_of_queries_give_the_whole_result(variant, kind, tensors, monkeypatch):
    mask = {"none": None, "padding": PADDING, "learned": torch.randn(TOKENS, TOKENS).requires_grad_()}[kind]
    module = built(variant)
    whole = run(module, tensors, mask)
    monkeypatch.setattr(BLOCKWISE, "_SCORES", 0)
    monkeypatch.setattr(BLOCKWISE, "_MIN_ROWS", 8)
    torch.testing.assert_close(run(module, tensors, mask), whole)

    def with_dropout(*inputs):
        torch.manual_seed(0)
        return module(*inputs, mask, dropout_p=0.3)

    assert torch.autograd.gradcheck(with_dropout, [t.requires_grad_() for t in tensors], fast_mode=True)


@pytest.mark.parametrize("variant", [variants.Sigmoid, variants.Softcap])
def test_the_score_matrix_is_neither_built_nor_kept(variant):
    tokens, kept = 1024, {}
    query, key, value = torch.empty(3, 32, HEADS, tokens, 64, device="meta", requires_grad=True)
    padding = torch.empty(32, 1, 1, tokens, dtype=torch.bool, device="meta").expand(-1, -1, tokens, -1)
    with Allocations() as seen:
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.setdefault(id(t), t), lambda t: t):
            output = built(variant)(query, key, value, padding)
        output.sum().backward()
    assert seen.largest <= 3 * query.nbytes  # a score matrix is as large as 16 queries
    assert sum(tensor.nbytes for tensor in kept.values()) < 4 * query.nbytes


@pytest.mark.gpu
def test_flex_passes_check_on_a_gpu():
    report = check_attention(functools.partial(flex, score_mod=alibi, mask_mod=nearby), device="cuda")
    assert report.ok, report


@pytest.mark.parametrize(
    "variant",
    [
        pytest.param(variant, marks=() if variant in OF_EACH_KIND else pytest.mark.slow)
        for variant in (*ALL, functools.partial(flex, score_mod=alibi))
    ],
)
def test_each_passes_check_and_keeps_its_precision(variant):
    report = check_attention(variant, device="cpu", site=Site("attn", 1, 4, 2, 16, 32))
    assert report.ok, report
    for row in ("output", "gradients", "boolean masks", "bfloat16", "backward agrees with forward"):
        assert report[row].grade == "pass", report
    assert report["fully masked rows"].grade == report["masked keys have no influence"].grade == "pass"
