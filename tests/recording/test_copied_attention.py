"""nn.MultiheadAttention with the formula in place of the fused call, unswapped, under `watch`."""

import inspect
import json
import math
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.commands import record, rows
from tests.recording.loops import Net, fit
from vitmask import watch
from vitmask.cli.main import main
from vitmask.comparison.report import as_json
from vitmask.comparison.verdicts import compare


def scores_scaled(query, key, value, root):
    return (query @ key.transpose(-2, -1) / root if root else query @ key.mT).softmax(-1) @ value


def query_scaled(query, key, value, root):
    return F.softmax(torch.matmul(query * (1 / root) if root else query, key.mT), dim=-1) @ value


def three_axes(query, key, value, root):
    q, k, v = ((query / root if root else query).flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1))
    return torch.bmm(torch.bmm(q, k.transpose(1, 2)).softmax(-1), v).view_as(query)


def by_einsum(query, key, value, root):
    scores = torch.einsum("bhid,bhjd->bhij", query, key)
    scores = scores / torch.tensor(root) if root else scores
    return torch.einsum("bhij,bhjd->bhid", scores.softmax(-1), value)


def as_torchs_docs(query, key, value, root):
    scores = query @ key.transpose(-2, -1) * (1 / (root or 1))
    scores += torch.zeros(query.size(-2), key.size(-2), dtype=query.dtype)
    return torch.dropout(torch.softmax(scores, dim=-1), 0.0, train=True) @ value


def scale_hidden(query, key, value, root):
    return scores_scaled(query * torch.full_like(query, 1 / (root or 1)), key, value, None)


class Copy(nn.Module):
    def __init__(self, stock, formula, root):
        super().__init__()
        self.weight, self.bias, self.out = stock.in_proj_weight, stock.in_proj_bias, stock.out_proj
        self.formula, self.root = formula, root

    def forward(self, tokens, *_, need_weights):
        heads = F.linear(tokens, self.weight, self.bias).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return self.out(self.formula(*heads, self.root).transpose(1, 2).flatten(2)), None


def copy_of_torchs_source(formula, root):
    """nn.MultiheadAttention on a copy of F.multi_head_attention_forward, in which SDPA is the formula."""
    scope = vars(F) | {
        "scaled_dot_product_attention": lambda q, k, v, *unused: formula(q, k, v, root),
        "has_torch_function": lambda tensors: False,
    }
    exec(inspect.getsource(F.multi_head_attention_forward), scope)
    own = types.SimpleNamespace(**scope)
    original = nn.MultiheadAttention.forward
    forward = types.FunctionType(
        original.__code__, original.__globals__ | {"F": own}, None, original.__defaults__
    )
    return type("CopiedAttention", (nn.MultiheadAttention,), {"forward": forward})


def net(formula=None, *, root=4.0, sharpness=1.0, from_source=False, seed=0):
    model = Net(seed, dropout=0.0)
    with torch.no_grad():
        model.block.attn.in_proj_weight[:64] *= math.sqrt(sharpness)
    if from_source:
        model.block.attn.__class__ = copy_of_torchs_source(formula, root)
    elif formula is not None:
        model.block.attn = Copy(model.block.attn, formula, root)
    return model


def watched(folder, models, autocast=None):
    for name, model in models.items():
        fit(model, watch(model, folder / name), range(1, 2), autocast)
    return as_json(compare([folder]))["backends"]


def answers(found):
    return {name: entry["answer"] for name, entry in found.items()}


@pytest.mark.parametrize(
    ("autocast", "sharpness", "answer"), [(None, 1, "luck"), (torch.bfloat16, 40, "precision")]
)
@pytest.mark.parametrize(
    ("formula", "from_source"),
    [
        (scores_scaled, False),
        (three_axes, False),
        (as_torchs_docs, True),
        pytest.param(query_scaled, False, marks=pytest.mark.slow),
        pytest.param(by_einsum, False, marks=pytest.mark.slow),
    ],
)
def test_a_copy_is_luck_or_precision_and_without_its_scale_a_bug(
    formula, from_source, autocast, sharpness, answer, tmp_path
):
    options = {"sharpness": sharpness, "from_source": from_source}
    models = {"copy": net(formula, **options), "unscaled": net(formula, root=None, **options)}
    found = watched(tmp_path, {"stock": net(sharpness=sharpness), **models}, autocast)
    assert answers(found) == {"stock": "baseline", "copy": answer, "unscaled": "bug"}
    assert (
        "scale in block.attn is 4 times that of stock. The scale is missing" in found["unscaled"]["summary"]
    )


def test_the_scale_is_blamed_only_where_the_scores_bear_it_out(tmp_path):
    models = {"stock": net(), "hidden": net(scale_hidden), "reseeded": net(scores_scaled, root=None, seed=1)}
    assert answers(watched(tmp_path, models)) == {"stock": "baseline", "hidden": "luck", "reseeded": "bug"}
    assert answers(as_json(compare([tmp_path], "reseeded"))["backends"])["stock"] == "unknown"
    unusual = {"stock": net(scores_scaled, root=2.0), "copy": net(query_scaled, root=2.0)}
    assert answers(watched(tmp_path / "unusual", unusual)) == {"stock": "baseline", "copy": "luck"}


def test_multi_head_attention_that_returns_its_weights_is_probed(tmp_path, capfd):
    model = net()
    model.block.attn.register_forward_pre_hook(
        lambda module, args, kwargs: (args, {"need_weights": True}), with_kwargs=True
    )
    assert answers(watched(tmp_path, {"stock": net(), "weights": model}))["weights"] == "luck"
    (site,) = rows(tmp_path / "weights", file="probes.jsonl")[0]["sites"].values()
    assert (site["kernel"], site["scale"]) == ("python", pytest.approx(1))
    assert record(tmp_path / "weights")["attention"]["unreached"] == []
    assert "probe" not in capfd.readouterr().err


@pytest.mark.slow
def test_the_command_gives_the_same_answers(tmp_path):
    watched(tmp_path, {"stock": net(), "copy": net(scores_scaled), "unscaled": net(scores_scaled, root=None)})
    assert main(["compare", str(tmp_path)]) == 0
    found = json.loads((tmp_path / "comparison.json").read_text())["backends"]
    assert answers(found) == {"stock": "baseline", "copy": "luck", "unscaled": "bug"}
