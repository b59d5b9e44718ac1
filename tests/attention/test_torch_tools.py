"""What works on the stock model works on the swapped one under torch's own tools, or is refused."""

import copy
import functools
import io
import pickle
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.utils import parametrize

from vitmask import masked_softmax, swap_attention
from vitmask.attention import attention_scores, attention_sites, flex, masked_safe, reference, sdpa, variants
from vitmask.attention.observing import observing
from vitmask.errors import AttentionError

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning",
    "ignore:There is a performance drop",
    "ignore:.*torch.jit",
    "ignore:The PyTorch API of nested tensors",
)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_heads, self.qkv, self.factor = 2, nn.Linear(8, 24), 1.0

    def forward(self, tokens):
        query, key, value = self.qkv(tokens).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4).unbind()
        return self.factor * F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)


class Bare(nn.Module):
    def forward(self, query, key, value, mask=None):
        return F.scaled_dot_product_attention(query, key, value, mask)


class Tempered(nn.Module):
    def __init__(self, site):
        super().__init__()
        self.temperature = nn.Parameter(torch.full((site.heads, 1, 1), 0.3))

    def forward(self, query, key, value, attn_mask=None, context=None):
        weights = masked_softmax(attention_scores(query, key) / self.temperature, attn_mask)
        return weights @ value + context.input.mean(-1)[:, None, :, None]


def by_hand(query, key, value, attn_mask=None):
    return masked_softmax(attention_scores(query, key), attn_mask) @ value


every_backend = pytest.mark.parametrize(
    "backend",
    [sdpa, reference, functools.partial(masked_safe, scale=3.0), Tempered],
    ids=["sdpa", "reference", "masked_safe", "Tempered"],
)


def swapped(backend):
    return swap_attention(nn.Sequential(Attention(), Attention()), backend), torch.randn(3, 5, 8)


def results(model, tokens):
    output = model(tokens)
    names, parameters = zip(*model.named_parameters(), strict=True)
    return output, dict(zip(names, torch.autograd.grad(output.square().sum(), parameters), strict=True))


def traced_and_saved(model, tokens):
    torch.jit.save(torch.jit.trace(model, tokens[:2]), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


TOOLS = {
    "shallow copy": lambda model, tokens: nn.Sequential(*map(copy.copy, model)),
    "export": lambda model, tokens: torch.export.export(model, (tokens,)).module(),
    "fx": lambda model, tokens: torch.fx.symbolic_trace(model),
    "fx of a site": lambda model, tokens: nn.Sequential(*map(torch.fx.symbolic_trace, model)),
    "fx, copied": lambda model, tokens: copy.deepcopy(torch.fx.symbolic_trace(model)),
    "fx, pickled": lambda model, tokens: pickle.loads(pickle.dumps(torch.fx.symbolic_trace(model))),
    "jit.trace": traced_and_saved,
}


@every_backend
@pytest.mark.parametrize("tool", TOOLS)
def test_a_transformed_model_has_the_backends_output_and_gradients(backend, tool):
    model, tokens = swapped(backend)
    torch.testing.assert_close(results(TOOLS[tool](model, tokens), tokens), results(model, tokens))


@every_backend
def test_gradients_for_each_sample_by_torch_func(backend):
    model, tokens = swapped(backend)
    parameters = {name: 2 * parameter.detach() for name, parameter in model.named_parameters()}

    def loss(parameters, sample):
        return torch.func.functional_call(model, parameters, sample[None]).square().sum()

    gradients = torch.vmap(torch.func.grad(loss), (None, 0))(parameters, tokens)
    model.load_state_dict(parameters)
    for index, sample in enumerate(tokens):
        ours = {name: gradient[index] for name, gradient in gradients.items()}
        torch.testing.assert_close(ours, results(model, sample[None])[1], atol=1e-4, rtol=1e-4)


@every_backend
def test_the_meta_device(backend):
    with torch.device("meta"):
        output, gradients = results(*swapped(backend))
    assert (output.shape, gradients["0.qkv.weight"].shape) == ((3, 5, 8), (24, 8))


def replicated(model, factor):
    """As `torch.nn.parallel.replicate` does for a GPU, with each parameter times `factor`."""
    replica = model._replicate_for_data_parallel()
    for name, child in model.named_children():
        setattr(replica, name, replicated(child, factor))
    for name, parameter in model.named_parameters(recurse=False):
        setattr(replica, name, parameter * factor)
    return replica


@every_backend
def test_a_replica_of_data_parallel_uses_its_own_parameters(backend):
    model, tokens = swapped(backend)
    before, doubled = model(tokens), {name: 2 * parameter for name, parameter in model.named_parameters()}
    assert torch.equal(replicated(model, 2)(tokens), torch.func.functional_call(model, doubled, tokens))
    assert torch.equal(model(tokens), before)


def test_a_shallow_copy_has_its_own_attributes_and_backend():
    (original, _), tokens = swapped(sdpa)
    before, twin = original(tokens), copy.copy(original)
    twin.factor = 2.0
    assert torch.equal(twin(tokens), 2 * before)
    assert not swap_attention(copy.copy(original), lambda query, key, value: 0 * value)(tokens).any()
    assert torch.equal(original(tokens), before)


def test_a_forward_that_another_library_wraps_runs_once_with_the_latest_backend():
    def wrap(module):
        inner = module.forward
        module.forward = lambda tokens: inner(tokens) + 1

    module, tokens = Attention(), torch.randn(3, 5, 8)
    wrap(module)
    assert (swap_attention(module, lambda query, key, value: 0 * value)(tokens) == 1).all()
    wrap(module := swap_attention(Attention(), sdpa))
    assert attention_sites(module) == [""]
    assert (swap_attention(module, lambda query, key, value: 0 * value)(tokens) == 1).all()


def test_a_parametrisation_comes_off_and_the_backend_stays():
    layer, tokens = nn.MultiheadAttention(8, 2, bias=False), torch.randn(5, 2, 8)
    parametrize.register_parametrization(layer, "in_proj_weight", nn.Tanh())
    swap_attention(layer, lambda query, key, value: 0 * value)
    parametrize.remove_parametrizations(layer, "in_proj_weight")
    assert not layer(tokens, tokens, tokens)[0].any()


def test_threads_keep_their_own_grids():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.attention = nn.Conv2d(1, 8, 1), Attention()

        def forward(self, images, meanwhile=None):
            tokens = self.embed(images).flatten(2).mT
            if meanwhile is not None:
                meanwhile.start()
                meanwhile.join()
            return self.attention(tokens)

    grids = []
    model = swap_attention(Model(), lambda query, key, value, context: grids.append(context.grid) or value)
    model(torch.ones(1, 1, 2, 3), threading.Thread(target=model, args=[torch.ones(1, 1, 3, 2)]))
    assert grids == [(3, 2), (2, 3)]


def test_feature_extraction_keeps_every_node_and_the_backend():
    timm = pytest.importorskip("timm")
    from torchvision.models.feature_extraction import create_feature_extractor, get_graph_node_names

    model = timm.models.VisionTransformer(32, depth=1, embed_dim=16, num_heads=2)
    images, nodes = torch.randn(2, 3, 32, 32), get_graph_node_names(model)[1]
    swap_attention(model, variants.RelativeBias)
    nn.init.normal_(next(model.blocks[0].attn.attention_backend.parameters()))
    assert set(nodes) <= set(get_graph_node_names(model)[1])
    extractor = create_feature_extractor(model, ["blocks.0.attn.qkv", "head"])
    assert torch.equal(extractor(images)["head"], model(images))
    assert attention_sites(extractor) == ["blocks.0.attn"]


@pytest.mark.parametrize("build", [lambda: nn.Sequential(Attention()), lambda: nn.MultiheadAttention(8, 2)])
def test_torchscript_is_refused(build):
    with pytest.raises(AttentionError, match=r"torch\.jit\.script cannot.*Use torch\.export"):
        torch.jit.script(swap_attention(build(), reference))


def test_a_traced_model_is_refused():
    with pytest.raises(AttentionError, match="Swap its attention first"):
        swap_attention(torch.fx.symbolic_trace(Bare()), reference)


def test_nested_tensors_reach_torchs_kernel_and_are_refused_elsewhere():
    rows = [torch.randn(3, 2, 8), torch.randn(5, 2, 8)]
    heads = torch.nested.nested_tensor(rows, layout=torch.jagged).transpose(1, 2)
    expected = Bare()(heads, heads, heads).values()
    assert torch.equal(swap_attention(Bare(), sdpa)(heads, heads, heads).values(), expected)
    for backend in (reference, masked_safe, flex, lambda query, key, value: value.cumsum(2)):
        with pytest.raises(AttentionError, match=r"nested tensors\. Pad them"):
            swap_attention(Bare(), backend)(heads, heads, heads)
    layer = swap_attention(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), sdpa).eval()
    with torch.no_grad(), pytest.raises(AttentionError, match=r"nested tensors\. Pad them"):
        layer(torch.nested.nested_tensor([row[:, 0] for row in rows]))


@pytest.mark.parametrize("backend", [sdpa, reference, masked_safe, flex, by_hand])
@pytest.mark.parametrize("bias", [causal_lower_right, causal_upper_left])
@pytest.mark.parametrize("queries", [3, 7])
def test_a_causal_bias_means_what_it_means_to_torch(backend, bias, queries):
    inputs = torch.randn(1, 2, queries, 4), torch.randn(1, 2, 7, 4), torch.randn(1, 2, 7, 4), bias(queries, 7)
    model, expected = swap_attention(Bare(), backend), Bare()(*inputs)
    torch.testing.assert_close(backend(*inputs), expected)
    torch.testing.assert_close(model(*inputs), expected)
    with observing(model, lambda site, backend, call: backend(call.cloned())):
        torch.testing.assert_close(model(*inputs), expected)


@pytest.mark.parametrize("backend", [sdpa, reference, masked_safe, flex, by_hand])
@pytest.mark.parametrize("value_width", [0, 3])
def test_a_head_width_of_zero_averages_the_values(backend, value_width):
    value = torch.randn(1, 2, 5, value_width)
    output = swap_attention(Bare(), backend)(value[..., :0], value[..., :0], value)
    torch.testing.assert_close(output, value.mean(2, keepdim=True).expand_as(value))


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("average", [True, False])
def test_multi_head_attention_returns_its_weights(batch, average):
    layer, tokens = nn.MultiheadAttention(8, 2, batch_first=True), torch.randn(*batch, 5, 8)
    options = {
        "attn_mask": torch.ones(5, 5, dtype=torch.bool).triu(2),
        "key_padding_mask": (torch.arange(5) == 3).expand(*batch, 5),
        "average_attn_weights": average,
    }
    expected = layer(tokens, tokens, tokens, **options)
    torch.testing.assert_close(
        swap_attention(layer, masked_safe)(tokens, tokens, tokens, **options), expected
    )


def test_a_variants_weights_are_refused_only_if_they_are_used():
    layer, tokens = swap_attention(nn.MultiheadAttention(8, 2), variants.Sigmoid), torch.randn(5, 2, 8)
    output, weights = layer(tokens, tokens, tokens)
    assert torch.equal(output, layer(tokens, tokens, tokens, need_weights=False)[0])
    for use in (
        lambda: weights.shape,
        lambda: weights[0],
        lambda: torch.stack([weights]),
        lambda: 2 * weights,
    ):
        with pytest.raises(AttentionError, match="need_weights=False"):
            use()
