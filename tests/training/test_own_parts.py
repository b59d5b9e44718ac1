"""The user's own model, data and Trainer."""

import csv

import lightning
import pytest
import timm
import torch
import torchvision
from lightning.pytorch.loggers import CSVLogger

from tests import datasets
from tests.commands import assert_same_run, checkpoint, interrupted, losses, own, record, resumed, rows, train
from vitmask.cli.main import main
from vitmask.data.batches import derive_seed
from vitmask.errors import DataError
from vitmask.models.build import build_model
from vitmask.settings import ModelSettings
from vitmask.training import ImageDataModule, ViTClassifier

NET = [*own("model", "Net", width=12), "model.act._target_=torch.nn.GELU", "model.depth=null"]
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


def test_a_model_of_ones_own_trains_and_is_scored_only_when_named(tmp_path, capfd):
    run = train(tmp_path / "run", *NET, "attention=masked_safe")
    assert checkpoint(run)["state_dict"]["out.weight"].shape == (10, 12)
    assert "Model: Net" in capfd.readouterr().out

    scoring = ["eval", f"model.weights={run}", "data.batch_size=12", "trainer.limit_val_batches=5"]
    scoring += ["trainer.accelerator=cpu", f"hydra.run.dir={tmp_path / 'scored'}"]
    assert main(scoring) == 1
    named = capfd.readouterr().err.rpartition(" add ")[2].split()
    assert sorted(named) == sorted(override for override in NET if "_target_" in override)
    assert main([*scoring, *named]) == 0
    assert record(tmp_path / "scored")["result"] == pytest.approx(record(run)["result"])


def test_torchvisions_vit_tells_its_own_size(tmp_path, capfd):
    shape = {
        "image_size": 16,
        "patch_size": 8,
        "num_layers": 1,
        "num_heads": 2,
        "hidden_dim": 8,
        "mlp_dim": 8,
    }
    arguments = [f"model.{key}={value}" for key, value in shape.items()]
    run = train(
        tmp_path, "model._target_=torchvision.models.VisionTransformer", *arguments, "model.depth=null"
    )
    assert record(run)["preprocessing"]["size"] == [16, 16]
    assert record(run)["attention"]["sites"] == ["encoder.layers.encoder_layer_0.self_attention"]
    target = "model._target_=torchvision.models.VisionTransformer"
    train(tmp_path / "other", target, *arguments, "model.depth=null", "data.image_size=24", expect=1)
    assert "fails on images of 24x24 px" in capfd.readouterr().err


@pytest.fixture(scope="module")
def on_the_sample(tmp_path_factory):
    return train(tmp_path_factory.mktemp("sample"), "augment.flip=0.5", "augment.mixup=0.2")


@pytest.mark.parametrize(
    "form", ["pil", "float", *(pytest.param(form, marks=pytest.mark.slow) for form in ("array", "uint8"))]
)
def test_datasets_of_ones_own_train_as_the_same_images_do_from_the_sample(form, on_the_sample, tmp_path):
    run = train(tmp_path, *own("data", "fashion", form=form), "augment.flip=0.5", "augment.mixup=0.2")
    assert losses(run) == pytest.approx(losses(on_the_sample), abs=1e-5)
    assert rows(run)[-1] == pytest.approx(rows(on_the_sample)[-1], abs=1e-5)
    assert record(run)["config"]["data"]["name"] == "custom"


def test_ones_own_model_on_a_dataset_that_draws_by_itself_still_resumes_exactly(tmp_path):
    common = [*NET, *own("data", "split_at_random"), "trainer.devices=3"]  # so that sums have an order
    run = interrupted(tmp_path / "run", 2, *common)
    assert_same_run(resumed(run, "data.workers=1"), train(tmp_path / "whole", *common))


@pytest.mark.parametrize(
    ("pair", "remedy"),
    [
        ([(torch.zeros(3, 4, 4), 0)], "Return two Datasets"),
        ((iter([]), iter([])), "__len__ and __getitem__"),
        (([{"image": 0}],) * 2, r"Make it \(image, label\)"),
        (([(torch.zeros(5, 4, 4), 0)],) * 2, "grey or RGB"),
        (([(torch.zeros(3, 4, 4), 0)], [(torch.zeros(3, 4, 4), 3)]), "has the label 3"),
    ],
)
def test_datasets_that_cannot_serve_are_refused(pair, remedy):
    with pytest.raises(DataError, match=remedy):
        ImageDataModule(pair)


@pytest.mark.filterwarnings("ignore")
def test_a_stock_trainer_gives_the_curve_of_the_command_line(tmp_path):
    run = train(tmp_path / "run", "optim.warmup_steps=2", "data.sample_val_images=60", "augment=standard")
    torch.manual_seed(derive_seed(0, "weights"))
    module = ViTClassifier(
        build_model(ModelSettings.parse({"depth": 2}), 10),
        label_smoothing=0.1,
        lr=2e-3,
        warmup_steps=2,
        clip_norm=1,
    )
    data = ImageDataModule(
        batch_size=12, augment=record(run)["config"]["augment"], seed=0, sample_val_images=60
    )
    logger = CSVLogger(tmp_path)
    trainer = lightning.Trainer(
        max_steps=4, val_check_interval=4, log_every_n_steps=1, logger=logger, **QUIET
    )
    trainer.fit(module, datamodule=data)
    logged = logger.experiment.metrics_file_path
    with open(logged) as file:
        table = list(csv.DictReader(file))
    for key in ("train/loss", "train/lr", "val/top1", "val/loss"):
        assert [float(row[key]) for row in table if row[key]] == pytest.approx(
            [row[key] for row in rows(run, key)]
        )


@pytest.mark.filterwarnings("ignore")
def test_under_a_stock_trainer_a_folder_trains_resumes_and_loads(tmp_path):
    root = datasets.folders(tmp_path / "data")

    def fit(steps, resume=None):
        torch.manual_seed(0)
        model = timm.create_model("vit_tiny_patch16_224", img_size=32, patch_size=8, depth=1, num_classes=3)
        options = {"precision": "bf16-mixed", "gradient_clip_val": 1.0, "default_root_dir": tmp_path}
        trainer = lightning.Trainer(max_steps=steps, logger=False, **options, **QUIET)
        data = ImageDataModule(root, image_size=32, batch_size=8, augment={"pad": 2}, workers=1)
        trainer.fit(ViTClassifier(model, lr=0.01, min_lr=0.01), datamodule=data, ckpt_path=resume)
        assert trainer.callback_metrics["val/count"] == 5
        return model, trainer.checkpoint_callback.best_model_path

    torch.testing.assert_close(fit(6, fit(3)[1])[0].state_dict(), fit(6)[0].state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore")
def test_the_classifier_takes_any_loader(tmp_path):
    items = torchvision.datasets.FakeData(10, (3, 28, 28), transform=torchvision.transforms.ToTensor())
    loader = torch.utils.data.DataLoader(items, 4)
    model = build_model(ModelSettings.parse({"depth": 1}), 10).eval()
    (scores,) = lightning.Trainer(logger=False, **QUIET).validate(ViTClassifier(model), loader, verbose=False)
    images, labels = next(iter(torch.utils.data.DataLoader(items, 10)))
    assert scores["val/loss"] == pytest.approx(
        torch.nn.functional.cross_entropy(model(images), labels).item()
    )
