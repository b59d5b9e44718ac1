import inspect
import logging

import lightning
import pytest
import torch

from tests import datasets
from tests.commands import custom, losses, record, rows, train
from vitmask.cli.main import main
from vitmask.settings.keys import DEFAULTS
from vitmask.settings.trainer import REFUSED

TEN_BATCHES = ["data.train_fraction=0.02", "trainer.max_steps=null", "model.depth=1", "probes.enabled=false"]


class Steps(lightning.LightningModule):
    """Notes when a stock Trainer validates, and on how many images."""

    def __init__(self):
        super().__init__()
        self.weight, self.validations = torch.nn.Parameter(torch.ones(())), {}

    def training_step(self, batch):
        return self.weight * 1

    def validation_step(self, batch):
        self.validations[self.global_step] = self.validations.get(self.global_step, 0) + len(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "arguments",
    [
        {"fast_dev_run": True},
        pytest.param({"fast_dev_run": 3}, marks=pytest.mark.slow),
        {"max_epochs": 2, "limit_train_batches": 3, "limit_val_batches": 2},
        {"max_epochs": 2, "limit_train_batches": 0.5, "limit_val_batches": 0.05},
        pytest.param(
            {"max_epochs": 2, "val_check_interval": 0.5, "limit_val_batches": 1}, marks=pytest.mark.slow
        ),
        {"max_epochs": 2, "limit_train_batches": 7, "val_check_interval": 0.5, "limit_val_batches": 1},
        {"max_epochs": 4, "limit_train_batches": 2, "check_val_every_n_epoch": 2, "limit_val_batches": 1},
        {"max_epochs": 1, "limit_val_batches": 0},
    ],
    ids=str,
)
def test_limits_mean_what_they_do_in_lightning(arguments, tmp_path):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "accelerator": "cpu",
    }
    stock, module = lightning.Trainer(**arguments, **quiet, num_sanity_val_steps=0), Steps()
    stock.fit(module, *(torch.utils.data.DataLoader(range(count), 12) for count in (120, 10_000)))
    run = train(tmp_path, *TEN_BATCHES, *(f"trainer.{key}={value}" for key, value in arguments.items()))
    assert len(losses(run)) == stock.global_step
    # A run's last step is always validated too.
    last = {stock.global_step: max(module.validations.values())} if module.validations else {}
    assert {row["step"]: row["val/count"] for row in rows(run, "val/count")} == module.validations | last
    assert record(run)["status"] == "finished"


def test_a_limited_validation_is_not_of_the_first_class_alone(tmp_path):
    run = train(tmp_path / "run", *datasets.on(root := datasets.folders(tmp_path / "data")))
    limited = ["data.val_split=train", "data.batch_size=3", "trainer.limit_val_batches=1"]
    assert main(["eval", f"model.weights={run}", *datasets.on(root), *limited, f"hydra.run.dir={run}"]) == 0
    lines = (run / "predictions.csv").read_text().splitlines()[1:]
    assert [line.split(",")[1] for line in lines] == ["0", "1", "2"]


def test_a_fast_dev_run_leaves_no_checkpoint_and_tells_no_logger(tmp_path, capfd):
    run = train(tmp_path, "trainer.fast_dev_run=true", "logger=[wandb,csv]", "callbacks=early_stopping")
    assert not [path for path in run.iterdir() if path.is_dir()]
    assert not capfd.readouterr().err


def test_debugging_arguments_reach_lightning(tmp_path, capfd, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "propagate", True)
    plain = losses(train(tmp_path / "plain"))
    try:
        debugging = [
            "trainer.profiler=simple",
            "trainer.deterministic=true",
            "trainer.num_sanity_val_steps=2",
        ]
        run = train(tmp_path / "run", *debugging)
        assert torch.are_deterministic_algorithms_enabled()
    finally:
        torch.use_deterministic_algorithms(False)
    assert "run_training_batch" in caplog.text
    assert (losses(run), len(rows(run, "val/top1"))) == (plain, 1)
    saboteur = [*custom("tests/training/saboteurs.py", "at_step"), "attention.action=nan_backward"]
    with pytest.warns(UserWarning, match="Error detected in"):
        train(tmp_path / "nan", *saboteur, "probes.enabled=false", "trainer.detect_anomaly=true", expect=1)
    assert "returned nan values" in capfd.readouterr().err


def test_each_argument_of_lightnings_trainer_is_honoured_or_refused_with_a_reason():
    assert set(inspect.signature(lightning.Trainer).parameters) <= {*DEFAULTS["trainer"], *REFUSED}


def test_a_run_tells_its_preprocessing_and_a_warm_up_that_outlasts_it(tmp_path, capfd):
    run = train(tmp_path, "optim.warmup_steps=400", "data.image_size=35", "data.mean=[0.1,0.2,0.3]")
    printed = capfd.readouterr()
    assert "reaches only 1% of optim.lr" in printed.err
    assert rows(run, "train/lr")[-1]["train/lr"] == pytest.approx(0.01 * 2e-3)
    assert "35x35 px, centre crop 1, bicubic, mean 0.1/0.2/0.3, std 0.5" in printed.out
    expected = {
        "size": [35, 35],
        "mean": [0.1, 0.2, 0.3],
        "std": [0.5] * 3,
        "crop_pct": 1,
        "interpolation": "bicubic",
    }
    assert expected.items() <= record(run)["preprocessing"].items()
