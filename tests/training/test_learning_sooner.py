"""What the CIFAR-10 recipes are made of: a whitening stem, mimetic weights, growing sizes, a linear rate."""

import math

import lightning
import pytest
import torch
import torch.nn.functional as F
from scipy.fft import dctn

import vitmask
from tests import datasets
from tests.commands import assert_same_run, interrupted, losses, own, record, resumed, rows, train
from vitmask.cli.main import main
from vitmask.errors import ConfigError
from vitmask.models.build import build_model
from vitmask.models.stem import whitening_filters
from vitmask.settings import ModelSettings, OptimSettings
from vitmask.training import ImageDataModule, ViTClassifier
from vitmask.training.optimizer import LearningRate

GROWING = ["augment.sizes=[14,21,28]", "model.dynamic_img_size=true", "trainer.max_steps=6"]


def micro(**keys):
    return build_model(ModelSettings.parse({"depth": 1, "patch_size": 4, **keys}), 10)


def test_the_filters_are_multiples_of_scipys_dct():
    patch = torch.randn(3, 4, 4, generator=torch.Generator().manual_seed(0))
    spectrum = torch.from_numpy(dctn(patch.numpy(), norm="ortho"))
    kept = torch.cat([spectrum[0].flatten(), spectrum[1:, :2, :2].flatten()])
    filters = whitening_filters().flatten(1)
    torch.testing.assert_close(F.normalize(filters, dim=1) @ patch.flatten(), kept)


def test_they_level_an_image_whose_spectrum_falls_as_a_photographs_does():
    noise = torch.randn(8, 1, 64, 64, generator=torch.Generator().manual_seed(0))
    frequency = torch.hypot(torch.fft.fftfreq(64)[:, None], torch.fft.fftfreq(64)).clamp(min=1 / 64)
    grey = torch.fft.ifft2(torch.fft.fft2(noise) / frequency**1.5).real.expand(-1, 3, -1, -1)
    filters = whitening_filters()[:16]
    after = F.conv2d(grey, filters).std((0, 2, 3))
    before = after / filters.flatten(1).norm(dim=1)
    assert before.max() / before.min() > 30
    assert after.max() / after.min() < 3


@pytest.mark.parametrize("channels", [None, 8])
@pytest.mark.parametrize("patch", [2, 4, 14])
def test_the_stem_keeps_the_grid_of_patches(patch, channels):
    model, grids = micro(whitening_stem=True, stem_conv_channels=channels, patch_size=patch), []

    def attention(query, key, value, *, context):
        grids.append(context.grid)
        return value

    vitmask.swap_attention(model, attention)
    model(torch.randn(2, 3, 28, 28))
    assert grids == [(28 // patch, 28 // patch)]


def test_mimetic_attention_starts_by_setting_a_token_against_its_neighbours():
    model = micro(init="mimetic", embed_dim=128)
    attention = model.blocks[0].attn
    query, key, value = attention.qkv.weight.detach().chunk(3)
    torch.testing.assert_close(attention.proj.weight @ value, -0.5 * torch.eye(128))
    places = model.blocks[0].norm1(model.pos_embed[0])
    scores = ((places @ query.T) @ (places @ key.T).T).view(7, 7, 7, 7)
    assert scores[3, 3, 3, 4] > scores[3, 3, 3, 6]
    assert scores[3, 3, 2, 3] > scores[3, 3, 0, 3]
    assert not model(torch.randn(1, 3, 28, 28)).any()


def test_a_rate_that_holds_and_falls_in_a_line_is_torchs():
    optimizer, schedulers = torch.optim.SGD([torch.zeros(1)], lr=0.5), torch.optim.lr_scheduler
    phases = [
        schedulers.LinearLR(optimizer, 0.1, 1, total_iters=9),
        schedulers.LinearLR(optimizer, 1, 0.2, total_iters=70),
    ]
    torchs = schedulers.SequentialLR(optimizer, phases, [40])
    optim = OptimSettings.parse({"lr": 0.5, "min_lr": 0.1, "lr_shape": "linear", "lr_hold": 0.3})
    for step in range(115):  # and past the end, as `min_epochs` can make it
        assert LearningRate(optim, 10, 110).after(step) == pytest.approx(torchs.get_last_lr()[0])
        optimizer.step()
        torchs.step()


def test_images_grow_in_training_while_scores_and_flops_are_of_the_whole_size(tmp_path):
    run = train(tmp_path / "growing", *GROWING, "probes.every_n_steps=1", "optim.lr=0")
    tokens = [row["sites"]["blocks.0.attn"]["tokens"] for row in rows(run, file="probes.jsonl")]
    assert tokens == [4, 4, 9, 9, 16, 16, 16]
    fixed = train(tmp_path / "fixed", *GROWING[1:], "optim.lr=0")
    assert [ours == theirs for ours, theirs in zip(losses(run), losses(fixed), strict=True)] == [
        *[False] * 4,
        *[True] * 2,
    ]
    assert [record(run)[key] for key in ("flops", "result")] == [
        record(fixed)[key] for key in ("flops", "result")
    ]


@pytest.mark.filterwarnings("ignore")
def test_they_grow_under_a_stock_trainer_and_keep_their_shape():
    model, shapes = micro(dynamic_img_size=True), []
    model.register_forward_pre_hook(lambda module, inputs: shapes.append(tuple(inputs[0].shape[2:])))
    quiet = {"logger": False, "enable_checkpointing": False, "limit_val_batches": 0, "accelerator": "cpu"}

    def fit(**length):
        data = ImageDataModule(None, (16, 32), batch_size=4, augment={"sizes": [8, 16]})
        lightning.Trainer(**length, **quiet).fit(ViTClassifier(model), datamodule=data)

    fit(max_epochs=2, limit_train_batches=4, accumulate_grad_batches=2)
    assert shapes == [(8, 16)] * 4 + [(16, 32)] * 4
    with pytest.raises(ConfigError, match="max_steps or max_epochs"):
        fit(max_epochs=-1)


@pytest.mark.parametrize(
    ("overrides", "remedy"),
    [
        (["augment.sizes=[28,14]"], "model.dynamic_img_size=true"),
        (["augment.sizes=[28,16]", "model.dynamic_img_size=true"], "a multiple of the patch size"),
        (["augment.sizes=[16]", *own("model", "Net"), "model.depth=null"], "augment.sizes to 14 or 21"),
        (["augment.sizes=[14,56]"], "would enlarge"),
        (["augment.sizes=[]"], "augment.sizes"),
        (["augment.sizes=[14]", "input=native"], "Leave one out"),
        (["model.whitening_stem=true"], "an even model.patch_size"),
        (["model.whitening_stem=true", "input=native"], "input=fixed"),
        (["model.stem_conv_channels=8"], "model.whitening_stem=true"),
        (["model.init=mimetic", "model.name=resnet10t", "model.depth=null"], "model.init=timm"),
        (["optim.lr_hold=1"], "optim.lr_hold"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(overrides, remedy, tmp_path, capfd):
    train(tmp_path / "run", *overrides, expect=1)
    assert remedy in " ".join(capfd.readouterr().err.split())
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("cifar10_quick", "attention=rope"),
        pytest.param("cifar10", "trainer.devices=2", marks=pytest.mark.slow),
    ],
)
def test_a_recipe_trains_resumes_to_the_same_bits_and_is_exported(name, more, tmp_path, capfd):
    (datasets.folders(tmp_path / "data") / "val").rename(tmp_path / "data" / "test")
    recipe = [f"experiment={name}", f"data.root={tmp_path / 'data'}", "trainer.max_steps=6", more]
    whole = train(tmp_path / "whole", *recipe)
    assert "validating on test" in capfd.readouterr().out
    assert losses(whole)[0] == pytest.approx(math.log(3))  # the head starts at zero
    assert_same_run(resumed(interrupted(tmp_path / "run", 3, *recipe)), whole)

    assert main(["export", str(whole), str(tmp_path / "export")]) == 0
    assert not (tmp_path / "export" / "config.json").exists()  # which timm would load without the stem
    images = torch.randn(2, 3, 32, 32)
    assert torch.equal(vitmask.load_model(tmp_path / "export")(images), vitmask.load_model(whole)(images))
