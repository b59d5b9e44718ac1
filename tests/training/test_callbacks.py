import csv

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.commands import assert_same_run, checkpoint, interrupted, losses, own, record, resumed, rows, train
from vitmask.cli.overrides import GROUPS

COUNTER = own("callbacks.counter", "Counter")
THREE_EPOCHS = [
    "trainer.limit_train_batches=4",
    "trainer.max_steps=12",
    "optim.warmup_steps=2",
    "model.depth=1",
]


def curve(run, key, file="metrics.jsonl"):
    return [(row["step"], row[key]) for row in rows(run, key, file)]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(
        tmp_path_factory.mktemp("unbroken"), *COUNTER, *THREE_EPOCHS, "trainer.accumulate_grad_batches=2"
    )


def test_what_a_callback_logs_joins_the_row_of_its_step(unbroken):
    assert curve(unbroken, "my/batches") == [(step, 2 * step) for step in range(1, 13)]
    assert all(row["my/global_step"] == row["step"] for row in rows(unbroken, "train/loss"))
    assert [index for _, index in curve(unbroken, "my/index")] == [1, 3, 5, 7] * 3
    assert curve(unbroken, "my/epochs") == [(4, 100), (8, 201), (12, 302)]
    for row in rows(unbroken, "val/top1"):
        assert (row["my/validations"], row["my/error"]) == pytest.approx(
            (row["step"] / 4, 100 - row["val/top1"])
        )


def test_a_callback_finds_the_loss_of_the_step_that_has_just_ended(unbroken):
    assert curve(unbroken, "my/loss") == curve(unbroken, "train/loss") != []


def test_a_callback_cannot_tell_that_its_run_was_resumed(unbroken, tmp_path):
    overrides = [*COUNTER, *THREE_EPOCHS, "trainer.accumulate_grad_batches=2", "trainer.log_every_n_steps=3"]
    for step in (1, 4, 6, 12):  # the first, an epoch's last, one in the middle, and the run's last
        interrupted(tmp_path, step, *overrides)
    assert_same_run(resumed(tmp_path), unbroken)
    for key in ("start", "first_step", "result", "best"):
        assert record(tmp_path)[key] == record(unbroken)[key]


def test_every_logger_gets_every_metric_across_a_resume_and_from_rank_0_alone(tmp_path, capfd):
    loggers = ["logger=[csv,tensorboard]", *COUNTER, *THREE_EPOCHS, "trainer.devices=2"]
    trusted = [*COUNTER, *own("callbacks.interrupt", "Interrupt"), "checkpoint.trust_pickles=true"]
    run = resumed(interrupted(tmp_path / "run", 6, *loggers).rename(tmp_path / "moved"), *trusted)
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    table = list(csv.DictReader((run / "csv" / "metrics.csv").read_text().splitlines()))
    for key in ("train/loss", "val/top1", "my/batches", "my/validations", "my/epochs"):
        expected = [pytest.approx(point) for point in curve(run, key)]
        assert [(event.step, event.value) for event in events.Scalars(key)] == expected
        assert [(int(row["step"]), float(row[key])) for row in table if row[key]] == expected
    assert {"speed/images_per_second", "probe/budget_used"} <= set(events.Tags()["scalars"])
    assert not capfd.readouterr().err


def test_a_logger_of_ones_own_gets_its_keys_and_the_config(tmp_path):
    run = train(tmp_path, *own("logger", "Lines", name="mine.jsonl"), "seed=7")
    assert curve(run, "train/loss", "mine.jsonl") == curve(run, "train/loss")
    assert '"seed": 7' in (run / "mine.config").read_text()


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_early_stopping_finishes_the_run_and_keeps_its_patience_over_a_resume(devices, tmp_path, capfd):
    stopping = ["callbacks=early_stopping", "callbacks.early_stopping.patience=2", "optim.lr=0"]
    common = [*stopping, "trainer.max_steps=40", "trainer.val_check_interval=2", f"trainer.devices={devices}"]
    run = resumed(interrupted(tmp_path, 6, *common))
    assert [step for step, _ in curve(run, "val/top1")] == [2, 4, 6]
    assert (record(run)["status"], record(run)["last_step"], len(losses(run))) == ("finished", 6, 6)
    assert "stopped early at step 6 of 40" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "last"),
    [
        ([*own("callbacks.stop", "Stop", step=3, rank=1), "trainer.devices=2"], 3),
        (
            [
                *own("callbacks.stop", "Stop", step=2, hook="on_train_batch_start"),
                "trainer.accumulate_grad_batches=3",
            ],
            3,
        ),
        ([*own("callbacks.stop", "Stop", step=4, hook="on_train_epoch_end", rank=1), "trainer.devices=2"], 4),
        pytest.param(
            [*own("callbacks.stop", "Stop", step=1), "trainer.min_steps=5"], 5, marks=pytest.mark.slow
        ),
        (["+trainer.max_time={milliseconds:1}", "trainer.min_epochs=1"], 4),
    ],
    ids=["one rank", "within a step", "after an epoch", "min_steps", "max_time"],
)
def test_however_a_run_is_asked_to_stop_it_ends_saved_probed_and_validated(overrides, last, tmp_path):
    run = train(tmp_path, *THREE_EPOCHS, "trainer.val_check_interval=10", *overrides)
    assert (record(run)["status"], len(losses(run)), checkpoint(run)["step"]) == ("finished", last, last)
    assert [step for step, _ in curve(run, "val/top1")] == [last]
    assert rows(run, file="probes.jsonl")[-1]["step"] == record(run)["best"]["step"] == last


@pytest.mark.parametrize(
    ("monitor", "pick"),
    [
        pytest.param("val/top1", max, marks=pytest.mark.slow),
        ("val/loss", min),
        pytest.param("my/validations", max, marks=pytest.mark.slow),
    ],
)
def test_the_best_and_the_latest_checkpoints_are_kept(monitor, pick, tmp_path):
    kept = [f"checkpoint.monitor={monitor}", "checkpoint.keep_last=2", "trainer.val_check_interval=1"]
    run = resumed(interrupted(tmp_path, 6, *COUNTER, *kept, "trainer.max_steps=8", "optim.lr=3"))
    names = sorted(path.name for path in (run / "checkpoints").iterdir())
    assert names == ["best.ckpt", "last.ckpt", "step-00000007.ckpt", "step-00000008.ckpt"]
    step, value = pick(curve(run, monitor), key=lambda point: point[1])
    assert (record(run)["best"]["step"], record(run)["best"]["value"]) == (step, value)
    assert torch.load(run / "checkpoints" / "best.ckpt", weights_only=True)["step"] == step


def test_lightnings_own_callbacks_change_no_bit(tmp_path, capfd):
    offered = f"callbacks=[{','.join(GROUPS['callbacks'])}]"
    saving = [
        "callbacks.save._target_=lightning.pytorch.callbacks.ModelCheckpoint",
        "callbacks.save.save_last=true",
    ]
    run = train(tmp_path / "run", offered, *saving, "optim.warmup_steps=2", "optim.ema_decay=0.9")
    assert not capfd.readouterr().err
    assert losses(run) == losses(train(tmp_path / "plain", "optim.warmup_steps=2"))
    assert curve(run, "lr-AdamW/pg1") == curve(run, "train/lr")
    assert (run / "lightning" / "checkpoints" / "last.ckpt").exists()
    assert checkpoint(run)["format"] == 2


def test_a_callback_may_freeze_layers(tmp_path, capfd):
    frozen = train(tmp_path / "frozen", *own("callbacks.freeze", "FreezeBlocks"), "optim.warmup_steps=1")
    assert not capfd.readouterr().err
    after, before = (
        checkpoint(run)["state_dict"] for run in (frozen, train(tmp_path / "still", "optim.lr=0"))
    )
    assert all(torch.equal(after[key], before[key]) == key.startswith("blocks.") for key in after)
