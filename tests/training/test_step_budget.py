"""What one step asks of the host and the network. On a GPU, each wait leaves the device idle."""

import json

import pytest

from tests.commands import own, train

# As on a GPU, the figures are read only now and then, and workers build the batches.
AS_ON_A_GPU = ["trainer.log_every_n_steps=20", "trainer.devices=2", "probes.enabled=false", "data.workers=1"]


def one_step(directory, *overrides):
    train(directory, *AS_ON_A_GPU, *own("callbacks.tally", "Tally", step=2), *overrides)
    return json.loads((directory / "tally.json").read_text())


@pytest.mark.parametrize(
    "overrides",
    [
        ["trainer.accumulate_grad_batches=3", "optim.clip_norm=1", "optim.ema_decay=0.9", "augment=standard"],
        pytest.param(["attention=reference"], marks=pytest.mark.slow),
        pytest.param(["attention=masked_safe"], marks=pytest.mark.slow),
        pytest.param(["trainer.precision=16-mixed"], marks=pytest.mark.slow),
        pytest.param(["trainer.precision=bf16-mixed", "model.positions=sincos"], marks=pytest.mark.slow),
    ],
)
def test_a_step_never_waits_for_the_device_and_exchanges_its_gradients_once(overrides, tmp_path):
    tally = one_step(tmp_path, *overrides)
    # This model fills one bucket. The second exchange, and the one read, are the hosts' vote on stopping.
    assert tally == {"collectives": ["gloo:all_reduce"] * 2, "reads": ["ranks.py: tolist"]}


@pytest.mark.slow
def test_buffers_that_change_are_still_sent(tmp_path):
    tally = one_step(tmp_path, *own("model", "with_batch_norm"))
    assert "gloo:broadcast" in tally["collectives"]
