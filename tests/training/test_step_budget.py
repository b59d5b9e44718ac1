"""What one step asks of the host and the network. On a GPU, each wait leaves the device idle."""

import pytest

from tests.commands import ROOT, own, rows, train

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
