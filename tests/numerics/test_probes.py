"""What the probes write into probes.jsonl for right and for faulty attention."""

import functools
import json

import pytest
import torch

from tests.attention import own_variants as own
from tests.numerics import coarse
from tests.numerics.faulty import attention, scale_gradient
from tests.numerics.test_check import NARROW, check
from tests.numerics.twins import IMAGES, timm_vit
from vitmask import swap_attention, watch
from vitmask.attention import sdpa
from vitmask.numerics import precision


def probed(directory, backend, dropout=0.0, **options):
    model = swap_attention(timm_vit(depth=1, attn_drop_rate=dropout), backend, **options)
    with watch(model, directory) as run:
        loss = model(IMAGES).square().mean()
        loss.backward()
        run.log({"train/loss": loss})
    return json.loads((directory / "probes.jsonl").read_text().splitlines()[0])["sites"]["blocks.0.attn"]


@pytest.mark.parametrize(
    ("backend", "is_rounding"),
    [(sdpa, None), (coarse.in_tf32, True), (functools.partial(attention, fault="subtle_scale"), False)],
)
def test_coarser_rounding_is_told_from_another_formula(backend, is_rounding, tmp_path):
    site = probed(tmp_path, backend)
    assert (site["budget_used"] > 1) == (is_rounding is not None)
    assert site.get("is_rounding") == site.get("float32_is_rounding") == is_rounding
    assert site["fault"] is site["fault_kind"] is None


@pytest.mark.parametrize(
    ("backend", "kind", "words"),
    [
        (lambda q, k, v: own.capped(scale_gradient(q, 1.01), k, v), "wrong_backward", "query gradient"),
        (own.Detached, "detached", "parameter temperature"),
        (functools.partial(own.capped, axis=-2), "softmax_axis", "wrong axis (queries)"),
        (functools.partial(coarse.wrong_with_dropout, fault="not rescaled"), "dropout", "not rescaled"),
    ],
)
def test_a_fault_has_a_kind_beside_its_sentence(backend, kind, words, tmp_path):
    site = probed(tmp_path, backend, **{"dropout": 0.1} if kind == "dropout" else {"variant": True})
    assert site["fault_kind"] == kind
    assert words in site["fault"]


def test_a_device_without_float64_is_given_none(monkeypatch, tmp_path):
    def noting(q, k, v):
        seen.add(q.dtype)
        return sdpa(q, k, v)

    seen = set()
    monkeypatch.setattr(precision, "has_float64", lambda device: False)
    assert check(noting, site=NARROW).ok
    assert probed(tmp_path, noting)["budget_used"] < 1
    assert seen == {torch.float32, torch.bfloat16, torch.float16}
