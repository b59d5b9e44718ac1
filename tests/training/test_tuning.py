"""Thawing, callbacks' rates and sums, and the averaged weights: on several ranks, and across a resume."""

import json
import math
from unittest import mock

import lightning
import pytest
import timm
import torch

from tests.commands import ROOT, checkpoint, interrupted, losses, own, record, resumed, rows, train
from tests.training import tuning
from tests.training.extensions import with_batch_norm
from vitmask.cli.main import main
from vitmask.models.build import build_model
from vitmask.models.weights import read_weights
from vitmask.settings import ModelSettings
from vitmask.training import ViTClassifier, ddp
from vitmask.training.ema import WeightAverage
from vitmask.training.groups import ParameterGroups
from vitmask.training.optimizer import freeze

FILE = ROOT / "tests" / "training" / "tuning.py"
THAW = [
    f"callbacks.thaw._target_={FILE}:Thaw",
    "trainer.limit_train_batches=3",
    "trainer.max_steps=6",
    "trainer.limit_val_batches=1",
    "optim.warmup_steps=1",
    "model.depth=1",
    "probes.enabled=false",
]
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


@pytest.fixture(scope="module")
def thawed(tmp_path_factory):
    return train(tmp_path_factory.mktemp("thawed"), *THAW)


def test_thawed_layers_get_the_callbacks_rate_and_the_runs_weight_decay(thawed):
    steps = rows(thawed, "weight/lr")
    assert [row["step"] for row in steps] == [4, 5, 6]
    for row in steps:
        assert [row["weight/lr"], row["bias/lr"]] == pytest.approx([row["train/lr"] / 10] * 2)
        assert (row["weight/decay"], row["bias/decay"]) == pytest.approx((0.05, 0))


@pytest.mark.parametrize("given", [1e-4, 1e-7])
def test_the_warm_up_does_not_multiply_a_rate_that_a_callback_has_raised(given):
    model = torch.nn.Linear(1, 1)
    groups = ParameterGroups(model, lambda: torch.optim.SGD(model.parameters(), 1e-3), 1e-3)
    groups.set_rate(1e-6)
    (group,) = groups.optimizer.param_groups
    group["lr"] = given  # a rate of its own, or a tenth of the group's
    for rate in (2e-6, 1e-3):
        groups.set_rate(rate)
    assert group["lr"] == pytest.approx(1e-4)


def test_layers_thawed_with_no_group_train_at_the_runs_rate(tmp_path):
    steps = rows(train(tmp_path, *THAW, "callbacks.thaw.by_hand=true"), "weight/lr")
    assert [row["weight/lr"] for row in steps] == pytest.approx([row["train/lr"] for row in steps]) != []


def test_thawed_layers_stay_thawed_after_a_resume_and_under_from_run(thawed, tmp_path):
    interrupted(run := tmp_path / "run", 3, *THAW)
    interrupted(run, 4, *THAW)
    assert main(["train", f"from_run={run}", f"hydra.run.dir={tmp_path / 'next'}"]) == 0
    assert losses(tmp_path / "next") == losses(thawed)[4:]
    assert rows(resumed(run)) == rows(thawed)
    torch.testing.assert_close(
        checkpoint(run)["state_dict"], checkpoint(thawed)["state_dict"], rtol=0, atol=0
    )


def test_ranks_agree_after_a_thaw_and_their_epoch_sums_survive_a_resume(thawed, tmp_path):
    run = resumed(
        interrupted(tmp_path, 5, *THAW, f"callbacks.sums._target_={FILE}:EpochSums", "trainer.devices=2")
    )
    assert [row["drift"] for row in rows(run, "drift")] == [0] * 6
    assert losses(run) == pytest.approx(losses(thawed), abs=1e-5)
    assert [(row["mean"], row["max_epoch"], row["metric"]) for row in rows(run, "mean")] == [
        (52, 103, 312),
        (55, 106, 330),
    ]


def test_an_epochs_sums_survive_a_resume_at_its_last_step(tmp_path):
    overrides = [f"callbacks.sums._target_={FILE}:EpochSums", *THAW[1:]]
    interrupted(tmp_path, 3, *overrides)
    run = resumed(interrupted(tmp_path, 4, *overrides))
    assert [(row["mean"], row["metric"]) for row in rows(run, "mean")] == [(2, 6), (5, 15)]


def test_from_run_at_another_image_size_starts_only_the_positions_afresh(tmp_path):
    parent = train(tmp_path / "parent", *THAW[1:], "optim.ema_decay=0.9")
    more = [f"from_run={parent}", "data.image_size=42", "trainer.max_steps=7"]
    assert main(["train", *more, f"hydra.run.dir={tmp_path / 'next'}"]) == 0
    moments = checkpoint(tmp_path / "next")["optimizer"]["state"].values()
    assert [each["exp_avg"].shape for each in moments if each["step"] != 7] == [(1, 36, 64)]


@pytest.mark.filterwarnings("ignore")
def test_a_stock_trainer_resumes_a_thaw_and_its_checkpoint_loads_as_weights(tmp_path):
    generator = torch.Generator().manual_seed(0)
    batches = [(torch.randn(4, 3, 28, 28, generator=generator), torch.arange(4)) for _ in range(2)]

    def fit(folder, start=None):
        torch.manual_seed(0)
        module = ViTClassifier(build_model(ModelSettings.parse({"depth": 1}), 10), ema_decay=0.9)
        saving = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path / folder, "{epoch}", save_top_k=-1)
        trainer = lightning.Trainer(max_epochs=3, callbacks=[tuning.Thaw(), saving], **QUIET)
        trainer.fit(module, torch.utils.data.DataLoader(batches, batch_size=None), ckpt_path=start)
        return module

    whole = fit("whole")
    again = fit("again", tmp_path / "whole" / "epoch=1.ckpt")
    torch.testing.assert_close(again.state_dict(), whole.state_dict(), rtol=0, atol=0)
    for use_ema, network in ((False, whole.model), (True, whole.ema.module)):
        weights = read_weights(str(tmp_path / "whole" / "epoch=2.ckpt"), use_ema=use_ema)
        torch.testing.assert_close(weights.state, dict(network.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("decay", [0.5, 0.9999, 1])
@torch.no_grad()
def test_the_average_is_of_the_trained_weights_alone(decay):
    (model := torch.nn.Linear(1, 1, dtype=torch.float64)).weight.fill_(1000)
    average, values = WeightAverage(model, decay), [3.0, 1.0, 4.0, 1.0, 5.0]
    for value in values:
        model.weight.fill_(value)
        average.update(model)
    shares = torch.tensor(decay, dtype=torch.float64) ** torch.arange(4, -1, -1)
    assert average.module.weight.item() == pytest.approx((shares * torch.tensor(values)).sum() / shares.sum())


def test_the_average_of_a_stored_run_goes_on_uncorrected():
    average = WeightAverage(torch.nn.Linear(1, 1), 0.9)
    average.steps = math.inf
    assert 1 - average.get_decay() == 1 - 0.9


def test_a_stored_run_keeps_the_groups_that_timm_formed_for_it(tmp_path):
    """Format 1 has no names, and its layer decay did nothing for a model with no blocks."""
    options = [*own("model", "with_batch_norm"), *THAW[1:], "optim.ema_decay=0.9"]
    run = interrupted(tmp_path, 2, *options)
    (stored := record(run))["config"]["optim"]["layer_decay"] = 0.5
    (run / "run.json").write_text(json.dumps(stored))
    old = checkpoint(run) | {"format": 1}
    for key in ("groups", "switches", "logged", "ema_steps"):
        del old[key]
    optimizer = timm.optim.create_optimizer_v2(
        model := with_batch_norm(10, 1), "adamw", 1e-3, 0.05, layer_decay=0.5, fused=True
    )
    model(torch.randn(2, 3, 28, 28)).sum().backward()
    optimizer.step()
    torch.save(old | {"optimizer": optimizer.state_dict()}, run / "checkpoints" / "last.ckpt")
    new = checkpoint(resumed(run))
    assert new["groups"]["names"][0] == ["embed.weight", "qkv.weight", "out.weight"]
    assert ({int(each["step"]) for each in new["optimizer"]["state"].values()}, new["ema_steps"]) == (
        {5},
        math.inf,
    )


def test_a_frozen_batch_norm_keeps_its_statistics():
    freeze(model := with_batch_norm(10, depth=1), ["embed", "act"])
    model(torch.randn(2, 3, 28, 28))
    assert not model.act.running_mean.any()


def test_ddp_is_built_on_the_stream_that_trains():
    """DDP keeps each parameter's AccumulateGrad node, and with it the stream that it was made on."""
    strategy = ddp.RepeatableDDP(buffers_change=False)
    strategy.model = ViTClassifier(torch.nn.Linear(1, 1))
    with (
        mock.patch.object(ddp.RepeatableDDP, "root_device", torch.device("cuda", 1)),
        mock.patch.object(ddp, "DistributedDataParallel") as wrapper,
        mock.patch("torch.cuda.stream") as side_stream,
    ):
        strategy.configure_ddp()
    assert (wrapper.call_args.kwargs, side_stream.called) == ({"device_ids": [1]}, False)
