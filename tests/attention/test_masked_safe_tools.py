"""`masked_safe`, `masked_softmax` and the variants under torch's own tools."""

import functools
import io
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils.flop_counter import FlopCounterMode

from tests.attention.harness import assert_all_close, assert_same_bits, exact, holey_mask, qkv, run
from vitmask import Context, Site, masked_softmax
from vitmask.attention import attention_scores, masked_safe, reference, variants
from vitmask.attention.backends.masked_safe import operators
from vitmask.attention.backends.masked_safe.kernel import dropout_seeds
from vitmask.errors import AttentionError

SITE = Site("attn", 0, 1, 3, 8, 24, (2, 4))


class Attention(torch.nn.Module):
    def forward(self, query, key, value, attn_mask):
        return masked_safe(query, key, value, attn_mask)


def by_softmax(query, key, value, attn_mask=None):
    return masked_softmax(attention_scores(query, key), attn_mask) @ value


def squared(backend):
    return lambda *inputs: backend(*inputs).square().sum()


def gradient_penalty(loss, query):
    (gradient,) = torch.autograd.grad(loss(query.requires_grad_()), query, create_graph=True)
    return gradient.square().sum() + query.sum()  # the last term gives autograd a path around attention


SECOND_DERIVATIVES = {
    "grad": lambda loss, query: torch.autograd.grad(gradient_penalty(loss, query), query),
    "backward": lambda loss, query: gradient_penalty(loss, query).backward(),
    "hvp": lambda loss, query: torch.autograd.functional.hvp(loss, query, query),
    "func.grad": lambda loss, query: torch.func.grad(lambda q: torch.func.grad(loss)(q).sum())(query),
    "func.hessian": lambda loss, query: torch.func.hessian(loss)(query),
    "func.jvp": lambda loss, query: torch.func.jvp(loss, (query,), (query,)),
}


@pytest.mark.parametrize("how", SECOND_DERIVATIVES)
@pytest.mark.parametrize("loss", [torch.sum, torch.linalg.norm])  # a sum's upstream gradient is a constant
def test_other_derivatives_are_refused(how, loss):
    query, key, value = qkv((1, 1), 2, 3, 2)
    with pytest.raises(AttentionError, match=r"no second derivative.*masked_softmax"):
        SECOND_DERIVATIVES[how](lambda query: loss(masked_safe(query, key, value)), query)


def test_functionalize_is_refused():
    with pytest.raises(AttentionError, match=r"Use torch\.export"):
        torch.func.functionalize(masked_safe)(*qkv())


def test_a_second_derivative_by_the_mask_is_refused():
    (query, key, value), bias = qkv(), torch.randn(9, 11, requires_grad=True)
    output = masked_safe(query.requires_grad_(), key, value, bias)
    (gradient,) = torch.autograd.grad(output.sum(), query, create_graph=True)
    with pytest.raises(AttentionError, match="no second derivative"):
        torch.autograd.grad(gradient.square().sum() + bias.sum(), bias)


@pytest.mark.parametrize("backend", [masked_safe, by_softmax])
@pytest.mark.parametrize(
    "dims", [(0, 0, 0, 0), (0, None, None, None), (None, None, None, 0), (1, 4, None, 2)]
)
@pytest.mark.parametrize("mask_shape", [(2, 3, 9, 11), (1, 3, 9, 11), (1, 1, 1, 11)])
def test_vmap_and_grad_in_either_order(backend, dims, mask_shape):
    stacks = [*qkv((4, 2, 3)), torch.randn(4, *mask_shape)]
    inputs = [t[0] if dim is None else t.movedim(0, dim) for t, dim in zip(stacks, dims, strict=True)]

    def results(attend):
        each = torch.func.vmap(torch.func.grad(squared(attend), (0, 1, 2, 3)), dims)
        total = torch.func.grad(squared(torch.func.vmap(attend, dims)), (0, 1, 2, 3))
        return [torch.func.vmap(attend, dims)(*inputs), *each(*inputs), *total(*inputs)]

    assert_all_close(results(backend), results(reference), 2e-5)


@pytest.mark.parametrize("mask", [None, torch.ones(9, 11).tril().bool(), holey_mask()])
def test_per_sample_gradients_with_a_constant_mask(mask):
    stacks = qkv((4, 3, 2))
    each = torch.func.vmap(torch.func.grad(squared(masked_safe)), (0, 0, 0, None))(*stacks, mask)
    torch.testing.assert_close(each, torch.func.grad(squared(by_softmax))(*stacks, mask))


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_obeys_vmaps_randomness(randomness):
    twice = [tensor.expand(2, -1, -1, -1, -1) for tensor in qkv()]
    first, second = torch.func.vmap(masked_safe, randomness=randomness)(*twice, dropout_p=0.5)
    assert torch.equal(first, second) == (randomness == "same")


def test_jacobians_by_batched_backward_passes():
    query, key, value = qkv((1, 2), 3, 4, 2)
    ours, truth = (functools.partial(attend, key=key, value=value) for attend in (masked_safe, reference))
    expected = torch.func.jacrev(truth)(query)
    torch.testing.assert_close(torch.func.jacrev(ours)(query), expected)
    torch.testing.assert_close(torch.autograd.functional.jacobian(ours, query, vectorize=True), expected)


def test_transforms_compile():
    def each(attend):
        return torch.func.vmap(torch.func.grad(squared(attend)))

    stacks = qkv((4, 2, 3))
    compiled = torch.compile(each(masked_safe), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(*stacks), each(reference)(*stacks))


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_backward_through_an_exported_program(strict):
    tensors, bias = qkv(), torch.randn(9, 11)
    exported = torch.export.export(Attention(), (*tensors, bias), strict=strict).module()
    bias.requires_grad_()
    assert_same_bits(
        run(lambda *inputs, attn_mask: exported(*inputs, attn_mask), tensors, bias),
        run(masked_safe, tensors, bias),
    )


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*")
def test_a_traced_module_runs_and_saves():
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(Attention(), (*qkv((3, 2)), holey_mask())), file)
    loaded, tensors, mask = torch.jit.load(io.BytesIO(file.getvalue())), qkv((3, 2)), holey_mask()
    assert_same_bits(
        run(lambda *inputs, attn_mask: loaded(*inputs, attn_mask), tensors, mask),
        run(masked_safe, tensors, mask),
    )


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.slow)])
@pytest.mark.parametrize("every_option", [pytest.param(False, marks=pytest.mark.slow), True])
def test_the_operators_pass_opcheck(dtype, every_option):
    tensors = [tensor.requires_grad_() for tensor in qkv(value_width=4, dtype=dtype)]
    options = (None, None, 0.0, False, 0.3, False)
    if every_option:
        options = (
            torch.randn(1, 3, 9, 11, requires_grad=True),
            dropout_seeds(tensors[0]),
            0.2,
            True,
            0.3,
            True,
        )
    torch.library.opcheck(operators.forward_operator, (*tensors, *options))
    fields = [item.detach() if torch.is_tensor(item) else item for item in (*tensors, *options)]
    output, row_stats, _ = operators.forward_operator(*fields)
    torch.library.opcheck(operators.backward_operator, (torch.randn_like(output), output, row_stats, *fields))


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"enable_gqa": True}])
def test_flops_are_those_of_sdpas_math_kernel(device, options):
    query, key, value = (tensor.to(device).requires_grad_() for tensor in qkv(value_width=4))
    if "enable_gqa" in options:
        key, value = key[:, :1], value[:, :1]

    def flops(attend):
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            output = attend(query, key, value, **options)
            forward = counter.get_total_flops()
            output.sum().backward()
        return forward, counter.get_total_flops()

    forward, both = flops(masked_safe)
    assert (forward, both) == flops(F.scaled_dot_product_attention)
    assert 0 < forward < both


@pytest.mark.parametrize("counter_first", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_flop_counter_may_be_imported_before_or_after(counter_first):
    program = f"""
import sys, torch
{"import torch.utils.flop_counter" * counter_first}
from vitmask.attention import masked_safe
assert ("torch.utils.flop_counter" in sys.modules) == {counter_first}
from torch.utils.flop_counter import flop_registry
assert torch.ops.vitmask.masked_safe_forward in flop_registry
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def built(name, tokens):
    if name not in variants.__all__:
        return {"masked_safe": masked_safe, "masked_softmax": by_softmax}[name]
    variant = getattr(variants, name)
    module = (variant(SITE) if "__init__" in vars(variant) else variant()).to(tokens.device)
    if "context" not in variant.forward.__annotations__:
        return module
    return functools.partial(module, context=Context(SITE, tokens, prefix_tokens=1, grid=SITE.grid))


everything = pytest.mark.parametrize("name", ["masked_safe", "masked_softmax", *variants.__all__])


@everything
def test_the_meta_device(name):
    tensors = [tensor.to("meta") for tensor in qkv(keys=9)]
    backend = built(name, torch.empty(2, 9, 24, device="meta"))
    results = run(backend, tensors, torch.ones(9, 9, dtype=torch.bool, device="meta"))
    assert all(result.is_meta and result.shape == (2, 3, 9, 8) for result in results)


@everything
def test_per_sample_gradients_are_those_of_a_loop(name):
    backend, stacks = built(name, torch.randn(2, 9, 24)), qkv((2, 2, 3), keys=9)
    loss = squared(functools.partial(backend, attn_mask=torch.arange(9).view(1, 9) < 7))
    samples = ([stack[n].clone().requires_grad_() for stack in stacks] for n in range(2))
    looped = [torch.autograd.grad(loss(*sample), sample[0])[0] for sample in samples]
    torch.testing.assert_close(torch.func.vmap(torch.func.grad(loss))(*stacks), torch.stack(looped))


@everything
def test_a_causal_bias_is_the_mask_that_it_stands_for(name):
    backend, tensors = built(name, torch.randn(2, 9, 24)), qkv(keys=9)
    expected = backend(*tensors, torch.ones(9, 9, dtype=torch.bool).tril())
    torch.testing.assert_close(backend(*tensors, causal_lower_right(9, 9)), expected)


@pytest.mark.parametrize("backend", [masked_safe, by_softmax])
@pytest.mark.parametrize("bias", [causal_lower_right, causal_upper_left])
def test_a_causal_bias_with_fewer_queries_than_keys(backend, bias):
    tensors = qkv((1, 2), 3, 7)
    torch.testing.assert_close(
        backend(*tensors, bias(3, 7)), F.scaled_dot_product_attention(*tensors, bias(3, 7))
    )


@pytest.mark.parametrize(
    ("function", "count"), [(masked_safe, 3), (masked_softmax, 2), (attention_scores, 2)]
)
def test_nested_tensors_are_refused(function, count):
    nested = torch.nested.nested_tensor([torch.randn(n, 3, 8) for n in (9, 5)], layout=torch.jagged)
    with pytest.raises(AttentionError, match=r"nested.*Pad them"):
        function(*[nested.transpose(1, 2)] * count)


@pytest.mark.parametrize("backend", [masked_safe, by_softmax])
def test_a_head_width_of_zero(backend):
    query, key, value = qkv(width=0, value_width=4)
    torch.testing.assert_close(backend(query, key, value), value.mean(2, keepdim=True).expand(-1, -1, 9, -1))
    assert_all_close(run(backend, [query, key, value]), exact([query, key, value], scale=1.0), 1e-5)
    output, *grads = run(backend, [*qkv()[:2], key])
    assert output.shape == (2, 3, 9, 0)
    assert not any(grad.any() for grad in grads)
