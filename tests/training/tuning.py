"""Callbacks that freeze, thaw and add up, as people fine-tune with them. Runs load them by path."""

import lightning
import torchmetrics
from lightning.pytorch.callbacks import BaseFinetuning


class Thaw(BaseFinetuning):
    """Freezes the blocks, and thaws them in the second epoch. It logs what shows whether that worked."""

    def __init__(self, by_hand=False):
        super().__init__()
        self.by_hand = by_hand

    def freeze_before_training(self, module):
        self.freeze(module.model.blocks)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1 and self.by_hand:
            self.make_trainable(module.model.blocks)
        elif epoch == 1:
            self.unfreeze_and_add_param_group(module.model.blocks, optimizer, initial_denom_lr=10)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        layer = module.model.blocks[0].mlp.fc1
        for name, parameter in layer.named_parameters():
            for group in optimizer.param_groups:
                if any(parameter is member for member in group["params"]):
                    self.log_dict({f"{name}/lr": group["lr"], f"{name}/decay": group["weight_decay"]})

    def on_train_batch_end(self, trainer, module, *batch):
        sums = module.all_gather(sum(weight.sum() for weight in module.model.parameters()).detach())
        self.log("drift", sums.max() - sums.min())


class EpochSums(lightning.Callback):
    """Logs the step's number plus 100 times the rank, reduced over the epoch in several ways."""

    def setup(self, trainer, module, stage):
        module.total = torchmetrics.SumMetric()

    def on_train_batch_end(self, trainer, module, *batch):
        value = trainer.global_step + 100.0 * trainer.global_rank
        for how in ("mean", "max"):
            self.log(how, value, on_step=how == "max", on_epoch=True, reduce_fx=how, sync_dist=True)
        module.total.update(value)
        self.log("metric", module.total, on_step=False, on_epoch=True)
