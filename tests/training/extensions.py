"""A user's own callbacks, logger, model and data. Runs load them by path."""

import json
import os
import signal
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import lightning
import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import Logger
from torch import nn
from torchvision import transforms

from vitmask.data.factory import open_sample


class Counter(lightning.Callback):
    """Logs from every kind of hook, and keeps a state that `weights_only` would refuse."""

    def __init__(self, start=0):
        self.counts = {"batches": np.int64(start), "epochs": 0, "validations": 0, "where": Path(".")}

    def on_train_epoch_start(self, trainer, module):
        self.counts["epochs"] += 1

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.counts["batches"] += 1
        seen = {"batches": self.counts["batches"], "index": batch_idx, "global_step": trainer.global_step}
        seen["loss"] = trainer.callback_metrics.get("train/loss", 0)
        self.log_dict({f"my/{name}": float(value) for name, value in seen.items()})

    def on_validation_epoch_end(self, trainer, module):
        self.counts["validations"] += 1
        self.log("my/validations", float(self.counts["validations"]), sync_dist=True)
        self.log("my/error", 100 - trainer.callback_metrics["val/top1"], sync_dist=True)

    def on_train_epoch_end(self, trainer, module):
        self.log("my/epochs", float(self.counts["epochs"] * 100 + trainer.current_epoch), sync_dist=True)

    def state_dict(self):
        return self.counts

    def load_state_dict(self, state):
        self.counts = state


class Stop(lightning.Callback):
    """Asks to stop at a step, from one hook and on one rank."""

    def __init__(self, step, hook="on_train_batch_end", rank=0):
        def stop(trainer, *rest):
            trainer.should_stop |= trainer.global_step == step and trainer.global_rank == rank

        setattr(self, hook, stop)


class FreezeBlocks(lightning.Callback):
    def setup(self, trainer, module, stage):
        module.model.blocks.requires_grad_(False)


class Interrupt(lightning.Callback):
    """Sends SIGTERM during the step in INTERRUPT_AT, so that a test can stop a run at an exact place."""

    def on_train_batch_end(self, trainer, *rest):
        if str(trainer.global_step) == os.environ.get("INTERRUPT_AT") and trainer.is_global_zero:
            signal.raise_signal(signal.SIGTERM)


class Reads(torch.overrides.TorchFunctionMode):
    """Notes each call that needs the values of a tensor which, on a GPU, would be on the device."""

    NAMES = "item tolist cpu numpy nonzero equal __bool__ __float__ __int__ __index__"

    def __init__(self):
        super().__init__()
        self.found, self.on_the_host = [], []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        if name in self.NAMES.split() and not any(args[0] is tensor for tensor in self.on_the_host):
            self.found.append(f"{name} in {sys._getframe(1).f_code.co_qualname}")
        result = function(*args, **kwargs or {})
        if function is torch.tensor and "device" not in (kwargs or {}):
            self.on_the_host.append(result)
        return result


class Tally(lightning.Callback):
    """Logs each step's reads and collectives, from its start to the next step's, in tally.jsonl."""

    def setup(self, trainer, module, stage):
        module.model.register_buffer("constant", torch.ones(3), persistent=False)
        self.counting = ExitStack()

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx % trainer.accumulate_grad_batches == 0 and trainer.is_global_zero:
            self.counting.close()
            if 2 <= trainer.global_step < trainer.max_steps - 1:  # DDP settles in the first two
                self.counting.enter_context(self.count(trainer.global_step + 1, trainer.default_root_dir))

    @contextmanager
    def count(self, step, folder):
        with torch.autograd.profiler.profile() as profiler, Reads() as reads:
            yield
        sent = [event.name for event in profiler.function_events if event.name.startswith("gloo:")]
        with (Path(folder) / "tally.jsonl").open("a") as file:
            print(json.dumps({"step": step, "collectives": sent, "reads": reads.found}), file=file)


class Lines(Logger):
    name, version = "lines", ""

    def __init__(self, save_dir, name):
        self.file = Path(save_dir) / name

    def log_metrics(self, metrics, step=None):
        with self.file.open("a") as file:
            print(json.dumps({"step": step, **metrics}), file=file)

    def log_hyperparams(self, params):
        self.file.with_suffix(".config").write_text(json.dumps(params))


class Net(nn.Module):
    def __init__(self, num_classes, width=8, act=None):
        super().__init__()
        self.embed, self.act = nn.Conv2d(3, width, 7, 7), act or nn.Identity()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, num_classes)

    def forward(self, images):
        tokens = self.act(self.embed(images)).flatten(2).mT
        query, key, value = self.qkv(tokens)[:, None].chunk(3, -1)
        return self.out(F.scaled_dot_product_attention(query, key, value).mean((1, 2)))


def with_batch_norm(num_classes, depth):
    return Net(num_classes, act=nn.BatchNorm2d(8))


class Items(torch.utils.data.Dataset):
    def __init__(self, split, count, transform):
        self.split, self.count, self.transform = split, count, transform

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        # Spread through the split, as limit_val_batches does it.
        index = range(self.count)[index] * len(self.split.labels) // self.count
        return self.transform(self.split.images[index]), self.split.labels[index]


FORMS = {
    "array": lambda image: image,
    "pil": transforms.ToPILImage(),
    "uint8": lambda image: torch.from_numpy(image)[None],
    "float": transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.5)]),
    "random": transforms.Compose([transforms.ToTensor(), transforms.RandomCrop(28, padding=4)]),
}


def fashion(form="pil", count=6000):
    sample = open_sample()
    train = Items(sample.train, count, FORMS[form])
    if count == len(sample.train.labels):  # otherwise every item is read for its label
        train.targets = sample.train.labels
    return train, Items(sample.val, 60, FORMS[form])


def split_at_random():
    return torch.utils.data.random_split(fashion("random", 100)[0], [80, 20])
