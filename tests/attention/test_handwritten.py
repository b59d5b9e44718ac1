"""Attention that is written out by hand: swapped, it gives what the model gives, without the scores."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from vitmask import swap_attention
from vitmask.attention import attention_sites, masked_safe, sdpa, variants
from vitmask.errors import AttentionError

BATCH, HEADS, TOKENS, WIDTH = 4, 3, 19, 8
SCALE = WIDTH**-0.5
PADDING = torch.arange(TOKENS) >= torch.tensor([TOKENS, 12, 7, 18])[:, None, None, None]


def textbook(m, q, k, v):
    return m.drop((q @ k.transpose(-2, -1) * SCALE).softmax(dim=-1)) @ v


def scaled_first(m, q, k, v):
    return F.softmax(torch.matmul(q * SCALE, k.mT), -1).matmul(v)


def with_casts(m, q, k, v):
    scores = torch.matmul(q, k.transpose(2, 3)) / WIDTH**0.5 + m.bias
    return F.dropout(F.softmax(scores, dim=-1, dtype=torch.float32).to(v.dtype), 0.5, training=False) @ v


def windows(m, q, k, v):
    scores = (SCALE * (q @ k.mT) + m.bias).view(2, -1, HEADS, TOKENS, TOKENS)
    scores = scores + (-100.0 * PADDING[:2]).unsqueeze(0)
    return torch.softmax(scores.view(-1, HEADS, TOKENS, TOKENS), -1) @ v


def cosine(m, q, k, v):
    scores = F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).mT
    return (scores * m.temperature.exp() + m.bias).softmax(-1) @ v


def in_place(m, q, k, v):
    scores = q @ k.mT
    scores *= SCALE
    scores += m.bias
    scores.masked_fill_(PADDING, -1e9)
    return scores.softmax(-1) @ v


def by_where(m, q, k, v):
    return torch.where(~PADDING, q @ k.mT * SCALE, -torch.inf).softmax(3).type_as(v) @ v


def by_where_blocked(m, q, k, v):
    return torch.where(PADDING, -1e9, q @ k.mT * SCALE).softmax(-1) @ v


def three_axes(m, q, k, v):
    q, k, v = (each.reshape(-1, TOKENS, WIDTH) for each in (q * SCALE, k, v))
    scores = (
        torch.bmm(q, k.transpose(1, 2)).view(BATCH, HEADS, TOKENS, TOKENS).masked_fill(PADDING, -torch.inf)
    )
    return torch.bmm(scores.view(-1, TOKENS, TOKENS).softmax(-1), v).view(BATCH, HEADS, TOKENS, WIDTH)


def with_baddbmm(m, q, k, v):
    q, k, v = (each.flatten(0, 1) for each in (q, k, v))
    scores = torch.baddbmm(m.bias.repeat(BATCH, 1, 1), q, k.mT, alpha=SCALE)
    return torch.bmm(scores.softmax(-1), v).unflatten(0, (BATCH, HEADS))


def five_axes(m, q, k, v):
    q, k, v = (each.unflatten(0, (2, 2)).transpose(1, 2) for each in (q, k, v))
    output = (q @ k.mT * SCALE + m.bias[:, None]).softmax(-1) @ v
    return output.transpose(1, 2).flatten(0, 1)


def with_einsum(m, q, k, v):
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    weights = (torch.einsum("b i h d, b j h d -> b h i j", q, k) * SCALE).softmax(-1)
    return torch.einsum("...hij,...jhd->...ihd", weights, v).transpose(1, 2)


def one_key_head(m, q, k, v):
    weights = (torch.einsum("bhid,bjd->bhij", q, k[:, 0]) * SCALE).softmax(-1)
    return torch.einsum("bhij,bjd->bhid", weights, v[:, 0])


def values_first(m, q, k, v):
    return (
        (v.mT @ (q @ k.mT * SCALE + m.bias).softmax(-1).transpose(-2, -1)).view(-1, HEADS, WIDTH, TOKENS).mT
    )


def keys_first(m, q, k, v):
    return (v.mT @ (k @ q.mT * SCALE + m.bias).softmax(-2)).mT


def two_products(m, q, k, v):
    return ((q @ k.mT + q @ v.mT) * SCALE).softmax(-1) @ v


def less_its_maximum(m, q, k, v):
    scores = q @ k.mT * SCALE
    return (scores - scores.amax(-1, keepdim=True).detach()).softmax(-1) @ v


def bias_on_patches(m, q, k, v):
    scores = q @ k.mT * SCALE
    scores[:, :, 1:, 1:] += m.bias[:, 1:, 1:]
    return scores.softmax(-1) @ v


def bias_by_rows(m, q, k, v):
    scores = q @ k.mT * SCALE + m.bias
    patches = scores[..., 1:, 1:].view(BATCH, HEADS, 3, 6, 3, 6) + m.bias[:, :3, None, :3, None]
    scores[..., 1:, 1:] = patches.view(BATCH, -1, 18, 18)
    m.scores = scores
    return scores.softmax(-1) @ v


def keeps_a_copy(m, q, k, v):
    weights = (q @ k.mT * SCALE).softmax(-1)
    m.weights = weights.clone().detach()
    return weights @ v


def odd_operands(m, q, k, v):
    scores = (q @ k.mT / torch.tensor(WIDTH).double().sqrt() + PADDING).masked_fill(~~PADDING, -torch.inf)
    return (scores.softmax(-1) @ v).add_(q)


WITHOUT_SCORES = [
    *(textbook, scaled_first, with_casts, windows, cosine, in_place, by_where, by_where_blocked, three_axes),
    *(with_baddbmm, five_axes, with_einsum, one_key_head, values_first, keys_first),
    *(bias_on_patches, bias_by_rows, odd_operands),
]
FORMS = [*WITHOUT_SCORES, two_products, less_its_maximum, keeps_a_copy]


class Attention(nn.Module):
    def __init__(self, form, dropout=0.0):
        super().__init__()
        self.form, self.num_heads, self.drop = form, HEADS, nn.Dropout(dropout)
        self.qkv = nn.Linear(HEADS * WIDTH, 3 * HEADS * WIDTH)
        self.bias = nn.Parameter(torch.randn(HEADS, TOKENS, TOKENS))
        self.temperature = nn.Parameter(torch.rand(HEADS, 1, 1))

    def forward(self, x):
        q, k, v = self.qkv(x).view(BATCH, TOKENS, 3, HEADS, WIDTH).permute(2, 0, 3, 1, 4).unbind()
        return self.form(self, q, k, v).transpose(1, 2).reshape(x.shape)


def tokens():
    return 2 * torch.randn(BATCH, TOKENS, HEADS * WIDTH, generator=torch.Generator().manual_seed(1))


def results(model, run=None):
    output = (model if run is None else run)(tokens())
    loss = (output.float() * tokens()).sum()
    return output, torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


class Recording:
    def __init__(self):
        self.calls = []

    def __call__(self, query, key, value, attn_mask=None, dropout_p=0.0, scale=None):
        self.calls.append((query, attn_mask, dropout_p, scale))
        return masked_safe(query, key, value, attn_mask, dropout_p, scale=scale)


@pytest.mark.parametrize("backend", [sdpa, masked_safe])
@pytest.mark.parametrize("form", FORMS)
def test_the_output_and_the_gradients_are_kept(form, backend):
    stock = Attention(form)
    swapped = swap_attention(copy.deepcopy(stock), backend)
    assert attention_sites(swapped) == [""]
    torch.testing.assert_close(results(swapped), results(stock), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("form", FORMS)
def test_the_backend_gets_heads_and_a_scale_as_from_sdpa(form):
    swap_attention(Attention(form), backend := Recording())(tokens())
    ((query, _, _, scale),) = backend.calls
    assert query.shape == (BATCH, HEADS, TOKENS, WIDTH)
    assert scale == pytest.approx(1 if form is cosine else SCALE)


def test_the_backend_gets_the_dropout_and_the_plain_query():
    model = swap_attention(Attention(textbook, dropout=0.25), backend := Recording())
    model(tokens()), model.eval()(tokens())
    model.form = scaled_first
    model(tokens())
    assert [dropout_p for _, _, dropout_p, _ in backend.calls] == [0.25, 0, 0]
    assert torch.equal(backend.calls[2][0], backend.calls[0][0])


def test_a_needed_argument_is_never_dropped():
    with pytest.raises(AttentionError, match="needs `attn_mask`"):
        swap_attention(Attention(windows), lambda query, key, value: value)(tokens())


@pytest.mark.parametrize("form", [scaled_first, in_place, bias_on_patches])
def test_no_tensor_waits_for_the_garbage_collector(form):
    kept = []

    def keeping(query, key, value, attn_mask=None):
        kept.append(weakref.ref(value))
        return sdpa(query, key, value, attn_mask)

    model = swap_attention(Attention(form), keeping)
    gc.disable()
    try:
        results(model)
        assert kept[0]() is None
    finally:
        gc.enable()


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.__name__.startswith(("bmm", "baddbmm", "_softmax"))
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("form", WITHOUT_SCORES)
def test_no_score_is_computed(form):
    counts = []
    for model in (stock := Attention(form), swap_attention(copy.deepcopy(stock), masked_safe)):
        with Products() as products:
            results(model)
        counts.append(products.count)
    assert counts[0] >= 3
    assert counts[1] == 0


@pytest.mark.parametrize("form", FORMS)
def test_under_autocast_it_is_at_least_as_exact_as_the_model_itself(form):
    stock = Attention(form)
    swapped, exact = swap_attention(copy.deepcopy(stock), masked_safe), results(stock)[0]
    with torch.autocast("cpu", torch.bfloat16):
        theirs, ours = stock(tokens()), swapped(tokens())
    assert ours.dtype == theirs.dtype
    assert (ours - exact).norm() <= 1.1 * (theirs - exact).norm()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    stock = Attention(windows)
    swapped = swap_attention(copy.deepcopy(stock), masked_safe)
    (checkpoint(swapped, tokens().requires_grad_(), use_reentrant=reentrant) * tokens()).sum().backward()
    torch.testing.assert_close(swapped.bias.grad, results(stock)[1][0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("form", [scaled_first, windows, in_place, three_axes, with_einsum, values_first])
def test_it_compiles_without_a_graph_break(form):
    torch.compiler.reset()
    model = swap_attention(
        Attention(form), lambda query, key, value, attn_mask: 2 * sdpa(query, key, value, attn_mask)
    )
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(results(model, compiled), results(model), atol=1e-4, rtol=1e-4)


def keeps_its_weights(m, q, k, v):
    m.weights = (q @ k.mT * SCALE).softmax(-1)
    return m.weights @ v


def test_weights_that_the_model_keeps_are_real_when_they_are_used():
    stock = Attention(keeps_its_weights)
    swapped = swap_attention(copy.deepcopy(stock), masked_safe)
    stock(tokens()), swapped(tokens())
    gradients = (torch.autograd.grad(m.weights[0].square().sum(), m.qkv.weight) for m in (swapped, stock))
    torch.testing.assert_close(*gradients)
    swap_attention(swapped, variants.Sigmoid)(tokens())
    with pytest.raises(AttentionError, match="a variant's weights are no plain softmax"):
        swapped.weights.mean()


def test_kept_scores_have_what_was_written_into_them():
    stock = Attention(bias_by_rows)
    swapped = swap_attention(copy.deepcopy(stock), masked_safe)
    stock(tokens()), swapped(tokens())
    assert torch.equal(swapped.scores + 0, stock.scores)


def talking_heads(m, q, k, v):
    return (
        F.linear((q @ k.mT).permute(0, 2, 3, 1), m.bias[0, :HEADS, :HEADS]).permute(0, 3, 1, 2).softmax(-1)
        @ v
    )


def capped(m, q, k, v):
    return torch.tanh(q @ k.mT).softmax(-1) @ v


def mixed(m, q, k, v):
    return (0.5 * (q @ k.mT).softmax(-1) + 0.5 * m.bias.softmax(-1)) @ v


def partly_overwritten(m, q, k, v):
    scores = q @ k.mT
    scores[:, :, 1:, 1:] *= 2
    return scores.softmax(-1) @ v


def over_the_queries(m, q, k, v):
    return (q @ k.mT).softmax(-2) @ v


def one_of_two(m, q, k, v):
    return textbook(m, q, k, v) + capped(m, q, k, v)


@pytest.mark.parametrize(
    ("form", "operation"),
    [
        (talking_heads, "linear"),
        (capped, "tanh"),
        (mixed, "mul"),
        (partly_overwritten, "setitem"),
        (over_the_queries, "a softmax over the queries"),
        (one_of_two, "tanh"),
    ],
)
def test_what_is_not_softmax_attention_is_refused_by_module_and_operation(form, operation):
    model = swap_attention(nn.Sequential(Attention(form)), sdpa)
    with pytest.raises(AttentionError, match=rf"^0 \(Attention\) .*`{operation}`.*attention=stock"):
        model(tokens())


class Twice(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


def test_other_products_in_a_site_are_left_as_they_are():
    def form(m, q, k, v):
        mixing = k.mT @ v
        mixing.view(-1).relu_()
        return textbook(m, q @ mixing * 0.1, k, v)

    stock = Attention(form)
    swapped = swap_attention(copy.deepcopy(stock), sdpa, sites=[""])
    torch.testing.assert_close(results(swapped), results(stock), atol=1e-2, rtol=1e-3)
    swapped.form = lambda m, q, k, v: textbook(m, q, k, v) @ Twice.apply(k.mT @ v)
    with pytest.raises(AttentionError, match=r"autograd\.Function"):
        results(swapped)


@torch.inference_mode()
def test_a_product_has_the_values_of_its_own_time_and_leaves_the_site_as_a_tensor():
    class Site(nn.Module):
        def forward(self, x):
            mixing = x.mT @ x
            x[0] += 1
            return F.scaled_dot_product_attention(x, x, x) @ mixing

    output = swap_attention(Site(), sdpa)(tokens())
    assert type(output) is torch.Tensor
    assert torch.equal(output, Site()(tokens()))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit", "ignore:There is a perf")
@pytest.mark.parametrize(
    "transformed",
    [
        lambda model: torch.export.export(model, (tokens(),)).module(),
        lambda model: torch.jit.trace(model, tokens()),
        lambda model: lambda x: torch.vmap(model)(x[None])[0],
    ],
    ids=["export", "jit.trace", "vmap"],
)
def test_torchs_tools_keep_the_backend(transformed):
    model = swap_attention(
        Attention(windows), lambda query, key, value, attn_mask: 2 * sdpa(query, key, value, attn_mask)
    )
    torch.testing.assert_close(transformed(model)(tokens()), model(tokens()), atol=1e-4, rtol=1e-4)


def test_float64_with_a_float32_mask():
    stock = Attention(windows).double()
    stock.bias.data = stock.bias.data.float()
    swapped = swap_attention(copy.deepcopy(stock), sdpa)
    with torch.no_grad():  # the bias and the mask are added to each other in float32
        torch.testing.assert_close(swapped(tokens().double()), stock(tokens().double()), atol=1e-5, rtol=0)


@pytest.mark.parametrize("has_formula", [False, True])
def test_products_may_feed_an_sdpa_call(has_formula):
    class Fused(Attention):
        def forward(self, x):
            x = x[:, None]
            return F.scaled_dot_product_attention(x, x, self.bias[:1] @ x, Twice.apply(x @ x.mT))

    class Both(Attention):
        def forward(self, x, fused=True):
            x = x[:, None]
            return F.scaled_dot_product_attention(x, x, self.bias[:1] @ x) if fused else x.softmax(-1)

    stock = (Both if has_formula else Fused)(None)
    gradients = [
        torch.autograd.grad(model(tokens() / 8).square().sum(), model.bias)
        for model in (swap_attention(copy.deepcopy(stock), masked_safe), stock)
    ]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def returns_its_weights(m, q, k, v):
    m.weights = (q @ k.mT * SCALE + m.bias).softmax(-1)
    return m.drop(m.weights) @ v


def test_weights_are_never_stale_nor_a_variants():
    model = swap_attention(Attention(returns_its_weights, dropout=0.1), masked_safe)
    model(tokens())
    model.bias.detach().add_(1)
    with pytest.raises(AttentionError, match="before the optimiser's step"):
        model.weights.sum()
    swap_attention(model, variants.Sigmoid)(tokens())
    with pytest.raises(AttentionError, match="no plain softmax"):
        copy.deepcopy(model).weights.sum()


def test_an_assignment_that_the_compiler_hides_is_not_lost():
    def form(m, q, k, v):
        scores = q @ k.mT
        scores[..., 0] = -torch.inf
        return scores.softmax(-1) @ v

    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="setitem"):
        torch.compile(swap_attention(Attention(form), sdpa), backend="eager", fullgraph=True)(tokens())


def test_value_residual_is_refused_on_windows():
    with pytest.raises(AttentionError, match="has windows"):
        swap_attention(swin(), variants.ValueResidual)(torch.randn(2, 3, 16, 16))


def swin():
    models = pytest.importorskip("torchvision.models")
    return models.SwinTransformer([2, 2], 12, [2], [2], [4, 4], num_classes=5, stochastic_depth_prob=0)


def swin_v2():
    models = pytest.importorskip("torchvision.models.swin_transformer")
    options = {"block": models.SwinTransformerBlockV2, "num_classes": 5, "stochastic_depth_prob": 0}
    return models.SwinTransformer([2, 2], 12, [2], [2], [4, 4], **options)


def eager_vit():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.ViTConfig(image_size=16, patch_size=4, attn_implementation="eager", **sizes)
    return transformers.ViTForImageClassification(config)


@pytest.mark.parametrize("build", [swin, swin_v2, eager_vit])
def test_real_models_keep_their_logits_and_gradients(build):
    def outcome(model):
        output = model(images)
        logits = getattr(output, "logits", output)
        return logits, torch.autograd.grad(logits.square().sum(), list(model.parameters()))

    stock, images = build(), torch.randn(2, 3, 16, 16)
    swapped = swap_attention(copy.deepcopy(stock), backend := Recording())
    torch.testing.assert_close(outcome(swapped), outcome(stock), atol=1e-4, rtol=1e-3)
    assert len(backend.calls) == len(attention_sites(swapped)) == 2
