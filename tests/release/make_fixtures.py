"""Make the files in `fixtures/COMMIT` with a checkout of that release.

    git worktree add ../release d6fe91a
    PYTHONPATH=../release OMP_NUM_THREADS=1 python tests/release/make_fixtures.py d6fe91a

The files stand for what users have on their disks, so those that exist are never made again.
"""

import os
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image

import vitmask
from vitmask.attention import reference
from vitmask.cli.main import main

FIXTURES = Path(__file__).resolve().with_name("fixtures")
PLACEHOLDER = "/fixtures"  # stands for a release's folder in the files' paths
TINY = ["logger=none", "model.depth=1", "model.embed_dim=8", "model.num_heads=2", "data.batch_size=12"]
NOISY = ["augment=standard", "model.drop_path_rate=0.1", "optim.ema_decay=0.9", "optim.warmup_steps=5"]
LONG = ["trainer.max_steps=60", "trainer.val_check_interval=25", "trainer.accumulate_grad_batches=2"]
BRIEF = ["trainer.max_steps=4", "trainer.limit_val_batches=2"]
SWEEP = ["-m", "seed=0,1", "trainer.max_steps=4", "hydra.sweep.dir=sweep"]
CODE = {
    "my_attention.py": """\
from vitmask import masked_softmax


def tempered(query, key, value, attn_mask=None, temperature=1.0):
    scores = query @ key.mT * query.shape[-1] ** -0.5
    return masked_softmax(scores / temperature, attn_mask) @ value
""",
    "more_attention.py": """\
def flavoured(query, key, value, variant=False):
    return (query @ key.mT * (2.0 if variant else query.shape[-1] ** -0.5)).softmax(-1) @ value


def detached(query, key, value):
    return (query @ key.detach().mT).sigmoid() @ value
""",
    "my_callback.py": """\
from lightning import Callback


class Counter(Callback):
    steps = 0

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.steps += 1
        module.log("counted", float(self.steps))

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]
""",
}


def train(name, *overrides, expect=0):
    assert main(["train", *TINY, *overrides, *[f"hydra.run.dir={name}"] * ("-m" not in overrides)]) == expect


def stop_midway(name, *overrides):
    def stop():
        log = Path(name, "metrics.jsonl")
        while not log.exists() or log.read_text().count("\n") < 10:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=stop, daemon=True).start()
    train(name, *LONG, *overrides, expect=143)


def pack(name):
    for split, count in (("train", 4), ("val", 1)):
        for label in range(3):
            (folder := Path("images", split, f"class{label}")).mkdir(parents=True)
            for number in range(count):
                pixels = np.full((24, 32, 3), 80 * label + 5 * number + count, np.uint8)
                Image.fromarray(pixels).save(folder / f"{number}.png")
    assert main(["pack", "images", name]) == 0
    shutil.rmtree("images")


def evaluation(name):
    assert main(["eval", "model.weights=sweep/sdpa-seed0", f"hydra.run.dir={name}"]) == 0


def watched_loop(directory, attention=None, **options):
    torch.manual_seed(0)
    small = {"img_size": 8, "patch_size": 4, "embed_dim": 8, "depth": 1, "num_heads": 2, "num_classes": 3}
    model = timm.create_model("vit_tiny_patch16_224", **small)
    if attention is not None:
        vitmask.swap_attention(model, attention)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    images, labels = torch.randn(6, 3, 8, 8), torch.arange(6) % 3
    with vitmask.watch(model, directory, config={"lr": 1e-3}, **options) as run:
        for step in range(1, 4):
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(images), labels)).backward()
            optimizer.step()
            run.log({"train/loss": loss}, step=step)
        run.log({"val/top1": 100 * (model(images).argmax(1) == labels).float().mean()}, step=step)


def watched(name):
    watched_loop(f"{name}/stock-0")
    watched_loop(f"{name}/mine-0", reference)


def custom(address, option):
    return ["attention=custom", f"attention.fn={address}", f"attention.{option}"]


FIRST = {
    "pack": pack,
    "sweep": lambda name: train(name, *SWEEP, "attention=sdpa,reference"),
    "eval": evaluation,
    "stopped": lambda name: stop_midway(name, *NOISY),
    "custom": lambda name: stop_midway(name, *custom("my_attention.py:tempered", "temperature=0.5")),
    "captured": lambda name: stop_midway(name, *custom("more_attention.py:flavoured", "variant=true")),
    "diverged": lambda name: train(
        name, "attention=reference", "input=native", "input.mask_queries=true", expect=1
    ),
}
RELEASES = {
    "fee0a9f": FIRST,
    "d6fe91a": FIRST
    | {
        "sweep": lambda name: train(
            name, *SWEEP, "attention=sdpa,reference,more_attention.py:detached", "attention.variant=true"
        ),
        "stopped": lambda name: stop_midway(
            name, *NOISY, "attention=gated", "callbacks.counter._target_=my_callback.py:Counter"
        ),
        "watched": watched,
        "differential": lambda name: train(name, "attention=differential", *BRIEF),
    },
}


def tidy(folder):
    """Drop what nothing reads back, and every path of this machine."""
    for pattern in (".lock", "report.html", "best.ckpt", "*.pdf", "comparison.csv", "comparison.md", "*.tex"):
        for file in folder.rglob(pattern):
            file.unlink()
    for checkpoints in set(folder.glob("sweep/*/checkpoints")) - {folder / "sweep/sdpa-seed0/checkpoints"}:
        shutil.rmtree(checkpoints)
    release = str(Path(vitmask.__file__).parents[1])
    for file in [*folder.rglob("*.json"), *folder.rglob("*.yaml")]:
        text = file.read_text().replace(str(folder), PLACEHOLDER).replace(release, "/release")
        file.write_text(text.replace(str(FIXTURES.parent), "/tests"))
    for file in folder.rglob("*.ckpt"):
        saved = torch.load(file)
        if address := saved["vitmask"].get("attention", {}).get("fn"):
            saved["vitmask"]["attention"]["fn"] = address.replace(str(folder), PLACEHOLDER)
            torch.save(saved, file)


if __name__ == "__main__":
    sys.dont_write_bytecode = True
    (folder := FIXTURES / sys.argv[1]).mkdir(exist_ok=True)
    os.chdir(folder)
    for name, text in CODE.items():
        Path(name).write_text(text)
    for name, make in RELEASES[sys.argv[1]].items():
        if not Path(name).exists():
            make(name)
    tidy(folder)
