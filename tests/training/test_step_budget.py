"""What one step asks of the host and the network. On a GPU, each wait leaves the device idle."""

import importlib
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.models import SwinTransformer

from tests.commands import ROOT, own, rows, train
from tests.numerics.twins import timm_vit
from tests.training.extensions import Reads
from tests.training.ideas import OneKeyHead, PlainViT, ValueMix
from vitmask import extra_loss, set_progress, swap_attention
from vitmask.attention import masked_safe, variants

IDEAS = ROOT / "tests" / "training" / "ideas.py"
# As on a GPU, the figures are read only now and then, and workers build the batches.
AS_ON_A_GPU = ["trainer.log_every_n_steps=4", "trainer.devices=2", "probes.enabled=false", "data.workers=1"]


def steps_3_and_4(directory, *overrides):
    train(directory, *AS_ON_A_GPU, "trainer.max_steps=5", *own("callbacks.tally", "Tally"), *overrides)
    return rows(directory, file="tally.jsonl")


@pytest.mark.parametrize(
    "overrides",
    [
        ["trainer.accumulate_grad_batches=3", "optim.clip_norm=1", "optim.ema_decay=0.9", "augment=standard"],
        pytest.param(
            [f"attention={IDEAS}:ValueMix", "trainer.accumulate_grad_batches=3"], marks=pytest.mark.slow
        ),
        pytest.param(
            [f"attention={IDEAS}:ValueMix+qk_norm+softcap", f"model._target_={IDEAS}:PlainViT"],
            marks=pytest.mark.slow,
        ),
        pytest.param(["attention=reference"], marks=pytest.mark.slow),
        pytest.param(["attention=masked_safe"], marks=pytest.mark.slow),
        pytest.param(["trainer.precision=16-mixed"], marks=pytest.mark.slow),
        pytest.param(["trainer.precision=bf16-mixed", "model.positions=sincos"], marks=pytest.mark.slow),
    ],
)
def test_a_step_never_waits_for_the_device_and_exchanges_its_gradients_once(overrides, tmp_path):
    usual, reading = steps_3_and_4(tmp_path, *overrides)
    assert usual["reads"] == []
    # This model fills one bucket. The second exchange is the hosts' vote on stopping.
    assert usual["collectives"] == ["gloo:all_reduce"] * 2
    assert reading["reads"]  # so the count can see a read


@pytest.mark.slow
def test_buffers_that_change_are_still_sent(tmp_path):
    tally, _ = steps_3_and_4(tmp_path, *own("model", "with_batch_norm"))
    assert "gloo:broadcast" in tally["collectives"]


class Waits(TorchDispatchMode):
    """Notes each operator, of the backward pass too, whose result the host needs or whose input it sends."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten.index.Tensor:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        elif operator is torch.ops.aten.lift_fresh.default:  # as in torch.tensor([...], device=...)
            waits = args[0].ndim > 0
        else:
            waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        self.found += [str(operator)] * bool(waits)
        return operator(*args, **kwargs or {})


def stack(*members):
    return members[0] if len(members) == 1 else partial(members[0], inner=stack(*members[1:]))


V, SLOW = variants, partial(pytest.param, marks=pytest.mark.slow)
MODELS = {
    "timm": (timm_vit, 16, {}),
    "by hand": (partial(PlainViT, 3, 2), 28, {"grid": (4, 4), "prefix_tokens": 1}),
    "swin": (partial(SwinTransformer, [4, 4], 8, [2], [2], [4, 4], stochastic_depth_prob=0.0), 32, {}),
}


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("by hand", stack(ValueMix, V.Rope, V.Window, V.Softcap)),
        SLOW("timm", stack(V.ValueResidual, V.Gated, V.QKNorm, V.Sinks, V.RelativeBias, V.Sigmoid)),
        SLOW("timm", stack(V.Differential, V.Linear)),
        SLOW("timm", OneKeyHead),
        SLOW("swin", masked_safe),
    ],
)
def test_sites_stacks_and_losses_add_no_wait_and_compile_once_without_a_break(name, backend, monkeypatch):
    def step(model, number):
        set_progress(model, number, 10)
        (forward(images).sum() + extra_loss(model)).backward()

    monkeypatch.setattr(importlib.import_module("vitmask.attention.blockwise"), "_SCORES", 0)
    monkeypatch.setattr(importlib.import_module("vitmask.attention.blockwise"), "_MIN_ROWS", 9)
    build, size, options = MODELS[name]
    forward = model = swap_attention(build(), backend, **options)
    images, graphs = torch.randn(2, 3, size, size), []
    step(model, 0)  # with the kernel's self-test
    with Reads() as reads, Waits() as waits:
        step(model, 1)
    assert reads.found == waits.found == []

    torch.compiler.reset()
    forward = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for number in (2, 3, 4):
        step(model, number)
    assert len(graphs) == 1
