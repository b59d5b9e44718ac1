"""`check` and the probes on shared tensors, extra losses, stacks and whole modules."""

from functools import partial

import pytest
import torch
from torch import nn

from tests.numerics.ideas import GroupedQueries, PlainGroupedQueries, ValueMix, plain_value_mix
from tests.numerics.test_check import check, names, without_half
from tests.numerics.twins import IMAGES, timm_vit
from vitmask import Site, set_progress, swap_attention
from vitmask.attention import sdpa
from vitmask.attention.variants import Differential, Gated, QKNorm, Rope, Sinks, ValueResidual, Window
from vitmask.cli.main import main
from vitmask.numerics.attention_weights import attention_weights
from vitmask.numerics.capture import capture_calls
from vitmask.numerics.probes import probe

slow = partial(pytest.param, marks=pytest.mark.slow)
SECOND = Site("attn", 1, 4, heads=2, head_dim=8, dim=16)
BACKWARD = "backward agrees with forward"
OWN_KEY = partial(plain_value_mix, name="first")


def swapped(backend, **options):
    """A model halfway through its run, with scores large enough to tell formulas apart."""
    model = timm_vit()
    for block in model.blocks:
        block.attn.qkv.weight.data *= 15
    set_progress(swap_attention(model, backend, **options), 1, 2)
    return model


def probed(backend, dtype=torch.float32, **options):
    model = swapped(backend, **options)
    return list(
        probe(model, lambda: model(IMAGES), dtype, loss=lambda logits: logits.square().mean()).values()
    )


@pytest.mark.parametrize(
    ("backend", "reference"),
    [
        (partial(ValueMix, fault="no fault: a detached target"), None),
        slow(partial(ValueMix, half=True), plain_value_mix),
        slow(partial(ValueMix, half=True), OWN_KEY),
    ],
)
def test_a_backend_that_reads_the_first_sites_values_passes(backend, reference):
    report = check(backend, reference=reference, site=SECOND, strict=True)
    assert report.ok, report
    assert names(report, "pass") >= {"first site", BACKWARD, "images do not mix"}


@pytest.mark.parametrize(
    ("fault", "reference", "row", "words"),
    [
        ("read", None, BACKWARD, "gradient into context.shared['v']"),
        slow("stores keys", OWN_KEY, "output", "differs from its reference"),
        slow("write", None, "first site", "backward pass is wrong"),
        slow("loss", None, BACKWARD, "of the extra loss drift"),
        slow("loss doubled", plain_value_mix, BACKWARD, "drift differs from the reference's"),
        slow("read", plain_value_mix, "gradients", "context.shared['v'] is 1.05 times"),
        slow("other image", None, "images do not mix", "another's output"),
    ],
)
def test_check_names_a_fault_in_what_is_shared_or_added(fault, reference, row, words):
    report = check(partial(ValueMix, fault=fault), reference=reference, site=SECOND)
    assert report[row].grade == "fail"
    assert words in report[row].detail


@pytest.mark.parametrize(
    ("fault", "reference", "kind", "words"),
    [
        ("read", None, "wrong_backward", "gradient into context.shared['v']"),
        ("loss", None, "wrong_backward", "of the extra loss drift"),
        ("loss detached", None, "detached", "of the extra loss drift"),
        ("loss doubled", plain_value_mix, "extra_loss", "differs from the reference's"),
    ],
)
def test_a_probe_names_it_too(fault, reference, kind, words):
    _, second = probed(partial(ValueMix, fault=fault), reference=reference)
    assert second["fault_kind"] == kind
    assert words in second["fault"]


def test_a_wrong_gradient_of_what_a_site_only_stores_is_found_there():
    def storing(query, key, value, context):
        context.shared["keys"] = 2 * key - key.detach()
        return sdpa(query, key, value)

    assert "key gradient of context.shared['keys']" in probed(storing)[0]["fault"]


@pytest.mark.parametrize(
    ("backend", "reference"),
    [
        (partial(ValueMix, half=True), OWN_KEY),
        (partial(Rope, inner=ValueResidual), None),
        (partial(GroupedQueries, half=True), PlainGroupedQueries),
        slow(partial(ValueMix, half=True), plain_value_mix),
        slow(partial(GroupedQueries, half=True), None),
        slow(partial(Sinks, inner=Window), None),
    ],
)
def test_probes_raise_no_false_alarm_in_half_precision(backend, reference):
    for site in probed(backend, torch.bfloat16, reference=reference):
        assert site["budget_used"] < 1
        assert site["fault"] is None
        is_whole = backend.func is GroupedQueries
        assert [site[key] is None for key in ("scale", "max_score", "entropy")] == [is_whole] * 3


def test_the_largest_score_is_the_one_that_the_softmax_gets():
    assert probed(QKNorm)[0]["max_score"] <= 8**0.5 < probed(sdpa)[0]["max_score"]


def weights_of(backend):
    """At the second site, with the same inputs for every backend."""
    torch.manual_seed(0)
    model = swapped(backend)
    tokens = torch.randn(2, 17, 32, generator=torch.Generator().manual_seed(0))
    run = lambda: [block.attn(sign * tokens) for block, sign in zip(model.blocks, (-1, 1), strict=True)]  # noqa: E731
    runner, call, _ = capture_calls(model, run, torch.float32)["blocks.1.attn"]
    return attention_weights(runner, call)


@pytest.mark.parametrize(
    ("stack", "alone"),
    [
        (Gated, sdpa),
        (ValueResidual, sdpa),
        (partial(Rope, inner=Gated), Rope),
        (partial(Gated, inner=Window), Window),
        (partial(Sinks, inner=Gated), Sinks),
    ],
)
def test_weights_that_the_output_hides_are_those_of_the_inner_backend(stack, alone):
    torch.testing.assert_close(weights_of(stack), weights_of(alone))


class Stating(nn.Module):
    def __init__(self, site, inner):
        super().__init__()
        self.inner = inner

    def forward(self, query, key, value):
        return -self.inner(query, key, value)

    def attention_weights(self, query, key):
        return -(query @ key.mT / 8**0.5).softmax(-1)


class StatingFromInner(Stating):
    def attention_weights(self, query, key, inner_weights):
        return -inner_weights[0]


def test_stated_weights_count_only_if_they_build_on_what_is_wrapped():
    torch.testing.assert_close(weights_of(Stating), -weights_of(sdpa))
    assert weights_of(partial(Stating, inner=Window)) is None
    torch.testing.assert_close(weights_of(partial(StatingFromInner, inner=Window)), -weights_of(Window))
    weights = weights_of(partial(Differential, inner=Window))
    assert torch.equal(weights == 0, weights_of(Window) == 0)


@pytest.mark.parametrize(
    ("options", "reference", "site"),
    [({}, None, SECOND), slow({"half": True}, None, None), slow({"half": True}, PlainGroupedQueries, SECOND)],
)
def test_a_whole_module_passes(options, reference, site):
    report = check(partial(GroupedQueries, **options), reference=reference, site=site, strict=True)
    assert report.ok, report
    assert names(report, "pass") >= {BACKWARD, "masked keys have no influence", "images do not mix"}


@pytest.mark.parametrize(
    ("fault", "reference", "row"),
    [
        ("mask ignored", None, "masked keys have no influence"),
        slow("batch leak", None, "images do not mix"),
        slow("backward", None, BACKWARD),
        slow("scale", PlainGroupedQueries, "output"),
    ],
)
def test_a_fault_in_a_whole_module_fails(fault, reference, row):
    assert row in names(check(partial(GroupedQueries, fault=fault), reference=reference, site=SECOND), "fail")


def test_a_variant_need_not_fit_shapes_that_its_site_never_has():
    def with_own_value(query, key, value, is_causal=False):
        return sdpa(query, key, value, is_causal=is_causal) + value

    report = check(without_half(with_own_value), variant=True, site=SECOND)
    assert report.ok, report
    assert "refuses one query" in report["other shapes"].detail


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "code", "said"),
    [
        ("attention=rope+value_residual strict=true model.depth=2", 0, "Rope+ValueResidual against"),
        ("attention=rope+gated model.depth=2", 0, "Rope+Gated against"),
        ("attention=sinks+window model.depth=2", 0, "2 sites"),
        ("attention=tests.numerics.ideas.ValueMix model.depth=3 attention.sites=[0,2]", 0, "first site"),
        ("attention=tests.numerics.ideas.ValueMix attention.fault=read model.depth=2", 1, "context.shared"),
        ("attention=tests.numerics.ideas.GroupedQueries model.depth=2", 0, "sites; input (2, "),
    ],
)
def test_check_in_a_model(overrides, code, said, capfd):
    assert main(["check", "trainer.accelerator=cpu", *overrides.split()]) == code
    assert said in " ".join(capfd.readouterr().out.split())
