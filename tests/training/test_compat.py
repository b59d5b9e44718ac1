"""Each private name in training/_compat.py. A failure here names what Lightning or torch has changed."""

import inspect
import signal

import lightning
import pytest
import torch
from lightning.pytorch.loggers import Logger
from timm.optim import Muon

from vitmask.training import _compat
from vitmask.training.loop import ResumableFitLoop, StepLoop

pytestmark = pytest.mark.filterwarnings("ignore")


class Events(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.events = torch.nn.Parameter(torch.ones(())), []

    def on_train_epoch_start(self):
        self.events.append(f"epoch {self.current_epoch}")

    def training_step(self, batch, batch_idx):
        self.events.append(f"batch {batch_idx}")
        self.log("value", 1.0)
        self.handler = signal.getsignal(signal.SIGTERM)
        return self.weight * 1

    def validation_step(self, batch):
        self.events.append(f"validation {self.global_step}")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


class StepsLogged(Logger):
    name, version = "", ""

    def __init__(self):
        self.steps = []

    def log_metrics(self, metrics, step=None):
        self.steps.append(step)

    def log_hyperparams(self, params):
        pass


def fitted(prepare=lambda trainer, module: None):
    """Five steps, two to an epoch."""
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    limits = {"max_steps": 5, "max_epochs": 3, "num_sanity_val_steps": 0, "log_every_n_steps": 1}
    module, trainer = Events(), lightning.Trainer(accelerator="cpu", logger=StepsLogged(), **limits, **quiet)
    prepare(trainer, module)
    trainer.fit(module, *(torch.utils.data.DataLoader(range(count)) for count in (2, 1)))
    return module


@pytest.fixture(scope="module")
def from_step_3():
    def prepare(trainer, module):
        steps = StepLoop(trainer, lambda: module.events.append("step"), lambda: trainer.global_step % 2)
        trainer.fit_loop = ResumableFitLoop(steps, 3, 2)

    return fitted(prepare)


def test_fit_loop_and_epoch_loop_go_on_from_a_step(from_step_3):
    events = [event for event in from_step_3.events if not event.startswith("validation")]
    assert events == ["batch 1", "step", "epoch 2", "batch 0", "step"]


def test_should_check_val_fx_decides_on_validation(from_step_3):
    assert [event for event in from_step_3.events if "validation" in event] == [
        "validation 3",
        "validation 5",
    ]


def test_batches_that_stepped_is_the_loggers_step(from_step_3):
    assert from_step_3.logger.steps == [4, 5]


def test_broadcast_sigterm_tensor_is_what_a_batch_calls():
    assert "self._broadcast_sigterm_tensor()" in inspect.getsource(_compat.EpochLoop.advance)


def test_leave_signals_alone():
    ours = signal.getsignal(signal.SIGTERM)
    assert fitted().handler != ours
    assert fitted(lambda trainer, module: _compat.leave_signals_alone(trainer)).handler == ours


def test_epoch_sums_carry_over_to_another_trainer():
    def adding_up(sums):
        def prepare(trainer, module):
            def after_batch(*batch):
                module.log("sum", 1.0, on_step=False, on_epoch=True, reduce_fx="sum")
                module.found = vars(module).get("found") or _compat.epoch_sums(trainer)

            module.on_train_start = lambda: _compat.restore_epoch_sums(trainer, sums)
            module.on_train_batch_end = after_batch

        return fitted(prepare).found

    (saved,) = adding_up(adding_up({})).values()
    assert saved["state"] == {"value": 2}


def test_remove_hooks_is_what_ddp_offers():
    assert "_remove_autograd_hooks" in vars(torch.nn.parallel.DistributedDataParallel)


def test_norms_of():
    assert _compat.norms_of([torch.tensor([3.0, 4.0]), torch.zeros(2, 2)]).tolist() == [5, 0]


@pytest.mark.parametrize("skip", [False, True])
def test_skip_fused_steps(skip):
    weight = torch.ones(1, requires_grad=True)
    weight.grad, optimizer = torch.ones(1), torch.optim.AdamW([weight], fused=True)
    _compat.skip_fused_steps(optimizer, torch.tensor(skip))
    optimizer.step()
    assert (weight.item() == 1) == skip


def test_muon_in_float32():
    def has_only_bf16s_digits():
        weight = torch.zeros(8, 8, requires_grad=True)
        weight.grad = torch.randn(8, 8, generator=torch.Generator().manual_seed(0))
        Muon([weight], lr=1, adjust_lr_fn=None).step()
        return torch.equal(weight, weight.bfloat16().float())

    with _compat.muon_in_float32():
        assert not has_only_bf16s_digits()
    assert has_only_bf16s_digits()
