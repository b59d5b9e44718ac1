"""The recipes against the values that their sources publish."""

import math

import pytest
import torch

from tests import datasets
from tests.commands import losses, train
from vitmask.cli.compose import compose
from vitmask.cli.overrides import GROUPS
from vitmask.models.build import build_model
from vitmask.settings import Settings
from vitmask.settings.keys import CONFIGS
from vitmask.training.optimizer import LearningRate, build_optimizer
from vitmask.training.schedule import Schedule

IMAGENET = 1_281_167
OUR_OWN = ("bf16_question", "cifar10", "cifar10_quick", "variants")
RECIPES = [name for name in GROUPS["experiment"] if name not in OUR_OWN]


def recipe(name, *overrides):
    return Settings.parse(compose([f"experiment={name}", "data.root=.", *overrides]))


def rate_of(settings):
    schedule = Schedule.of(settings, IMAGENET)
    return LearningRate(settings.optim, schedule.warmup_steps, schedule.steps)


@pytest.mark.parametrize(
    ("name", "overrides", "count"),
    [
        ("vit_s16", [], 22_122_472),
        ("vit_s16", ["model.pre_logits=false"], 21_974_632),
        ("deit_tiny", [], 5_717_416),
        ("deit_small", [], 22_050_664),
        ("deit_base", [], 86_567_656),
        ("finetune", [], 86_567_656),
    ],
)
def test_parameter_counts(name, overrides, count):
    with torch.device("meta"):
        model = build_model(recipe(name, *overrides).model, 1000)
    assert sum(parameter.numel() for parameter in model.parameters()) == count


def test_the_plain_vits_schedule():
    rate = rate_of(recipe("vit_s16"))
    assert (rate.steps, rate.warmup_steps) == (112_603, 10_000)
    rates = [rate.after(step) for step in (4_999, 10_000, 61_301, 112_602)]
    assert rates == pytest.approx([5e-4, 1e-3, 5e-4, 0], abs=1e-8)


@pytest.mark.parametrize("size", ["tiny", "small", "base"])
def test_deits_schedule_and_regularisation(size):
    from timm.scheduler import CosineLRScheduler

    settings = recipe(f"deit_{size}")
    rate = rate_of(settings)
    assert (rate.steps, rate.warmup_steps) == (round(300 * IMAGENET / 1024), round(5 * IMAGENET / 1024))
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1e-3)
    timms = CosineLRScheduler(
        optimizer, rate.steps - rate.warmup_steps, 1e-5, warmup_t=rate.warmup_steps, warmup_prefix=True
    )
    for step in range(100, rate.steps, 5000):
        assert rate.after(step) == pytest.approx(timms._get_lr(step)[0], abs=2e-7)
    augment = settings.augment
    assert (augment.mixup, augment.cutmix, augment.erase, augment.repeats, augment.label_smoothing) == (
        0.8,
        1,
        0.25,
        3,
        0.1,
    )
    assert (settings.optim.clip_norm, settings.model.arguments) == (None, {"drop_path_rate": 0.1})


@pytest.mark.parametrize(("name", "decay"), [("vit_s16", 0.1), ("deit_tiny", 0.05)])
def test_only_kernels_decay(name, decay):
    settings = recipe(name, "model.depth=2")
    model = build_model(settings.model, 1000)
    decays = {
        p: group["weight_decay"]
        for group in build_optimizer(model, settings.optim).param_groups
        for p in group["params"]
    }
    for key, parameter in model.named_parameters():
        assert decays[parameter] == (decay if key.endswith(".weight") and "norm" not in key else 0), key


def test_the_plain_vits_initialisation():
    model = build_model(recipe("vit_s16", "model.depth=1").model, 1000)
    block = model.blocks[0]
    deviations = {
        block.attn.qkv: math.sqrt(2 / (384 + 384)),
        block.attn.proj: math.sqrt(2 / (384 + 384)),
        block.mlp.fc1: math.sqrt(2 / (384 + 1536)),
        model.patch_embed.proj: math.sqrt(1 / (16 * 16 * 3)),
        model.head.pre_logits: math.sqrt(1 / 384),
    }
    for layer, deviation in deviations.items():
        assert layer.weight.std().item() == pytest.approx(deviation, rel=0.01)
    assert not model(torch.randn(1, 3, 224, 224)).any()

    row, column, frequency = 3, 5, 10_000 ** (-7 / 95)
    expected = [wave(place * frequency) for place in (column, row) for wave in (math.sin, math.cos)]
    assert model.pos_embed[0, row * 14 + column, 7::96].tolist() == pytest.approx(expected)
    assert not model.pos_embed.requires_grad


@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_takes_steps_and_states_its_standing(name, tmp_path, capfd):
    overrides = [
        f"experiment={name}",
        f"data.root={datasets.folders(tmp_path / 'data')}",
        "data.batch_size=4",
    ]
    overrides += ["model.img_size=32", "model.depth=1", "optim.warmup_steps=4"]
    if name == "finetune":
        torch.save(build_model(recipe(name, *overrides[-2:]).model, 7).state_dict(), tmp_path / "w.pt")
        overrides.append(f"model.weights={tmp_path / 'w.pt'}")
    found = losses(train(tmp_path / "run", *overrides))
    assert len(set(found)) == 4
    assert found[0] == pytest.approx(math.log(3), abs=0.5)  # three classes, and an untrained head
    assert "Warning" not in capfd.readouterr().err  # such as one about the zero head's first gradients
    header = (CONFIGS / "experiment" / f"{name}.yaml").read_text()
    assert all(part in header for part in ("Source:", "Published:", "Deviations:", "We have not reproduced"))
