"""Make the files in `fixtures/` with a checkout of the release.

    git worktree add /tmp/release fee0a9f
    python tests/release/make_fixtures.py /tmp/release

The files stand for what users have on their disks, so they are made once and never edited.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
FIXTURES = HERE / "fixtures"
PLACEHOLDER = "/fixtures"  # stands for this folder in the files' paths
TINY = ["logger=none", "model.depth=1", "model.embed_dim=8", "model.num_heads=2", "data.batch_size=12"]
NOISY = ["augment=standard", "model.drop_path_rate=0.1", "optim.ema_decay=0.9", "optim.warmup_steps=5"]
LONG = ["trainer.max_steps=60", "trainer.val_check_interval=25", "trainer.accumulate_grad_batches=2"]
CUSTOM = ["attention=custom", "attention.fn=my_attention.py:tempered", "attention.temperature=0.5"]
CURVES = {
    "plain": ["trainer.max_steps=20"],
    "native": ["trainer.max_steps=8", "input=native", "attention=masked_safe", *NOISY],
    "ranks": ["trainer.max_steps=8", "trainer.devices=2", "optim.name=lamb", "optim.layer_decay=0.5", *NOISY],
    "epochs": ["data=imagenet", "data.root=pack", "model=vit_micro", "trainer.max_epochs=30", "seed=4"],
}
ATTENTION = """\
from vitmask import masked_softmax


def tempered(query, key, value, attn_mask=None, temperature=1.0):
    scores = query @ key.mT * query.shape[-1] ** -0.5
    return masked_softmax(scores / temperature, attn_mask) @ value
"""
PICKLING = """
import functools, timm, torch
from vitmask import check_attention, swap_attention
from vitmask.attention import masked_safe, reference, sdpa

torch.manual_seed(0)
layer = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
small = {"img_size": 8, "patch_size": 4, "embed_dim": 8, "depth": 1, "num_heads": 2, "num_classes": 3}
cases = [(layer, masked_safe, torch.randn(2, 5, 8))]
for backend in (masked_safe, functools.partial(reference, scale=3.0), sdpa):
    cases.append((timm.create_model("vit_tiny_patch16_224", **small), backend, torch.randn(2, 3, 8, 8)))
models = [(swap_attention(model, backend).eval(), x) for model, backend, x in cases]
saved = {"models": [(model, x, model(x).detach()) for model, x in models], "report": check_attention(sdpa)}
torch.save(saved, "pickled.pt")
"""


def start(*arguments):
    env = os.environ | {"PYTHONPATH": sys.argv[1], "OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.Popen([sys.executable, *arguments], cwd=FIXTURES, env=env)


def run(*arguments):
    assert start(*arguments).wait() == 0


def curve_of(*overrides):
    run("-m", "vitmask", "train", *TINY, *overrides, "hydra.run.dir=scratch")
    rows = (FIXTURES / "scratch" / "metrics.jsonl").read_text().splitlines()
    shutil.rmtree(FIXTURES / "scratch")
    return {"command": ["train", *TINY, *overrides], "rows": list(map(json.loads, rows))}


def stop_midway(name, *overrides):
    job = start("-m", "vitmask", "train", *TINY, *overrides, f"hydra.run.dir={name}")
    log = FIXTURES / name / "metrics.jsonl"
    while not log.exists() or log.read_text().count("\n") < 10:
        time.sleep(0.001)
    job.send_signal(signal.SIGTERM)
    assert job.wait() == 143


if __name__ == "__main__":
    sys.path.append(str(HERE.parent))
    import datasets

    FIXTURES.mkdir()
    (FIXTURES / "my_attention.py").write_text(ATTENTION)
    run("-c", PICKLING)
    run("-m", "vitmask", "pack", str(images := datasets.folders(FIXTURES / "images")), "pack")
    shutil.rmtree(images)
    sweep = ["attention=sdpa,reference", "seed=0,1", "trainer.max_steps=4", "hydra.sweep.dir=sweep"]
    run("-m", "vitmask", "train", "-m", *TINY, *sweep)
    curves = {name: curve_of(*overrides) for name, overrides in CURVES.items()}
    for name, overrides in {"stopped": [*NOISY, *LONG], "custom": [*CUSTOM, *LONG]}.items():
        stop_midway(name, *overrides)
        curves[name] = curve_of(*overrides)
    (FIXTURES / "curves.json").write_text(json.dumps(curves) + "\n")
    for file in [*FIXTURES.rglob(".lock"), *FIXTURES.rglob("report.html")]:
        file.unlink()
    for file in [*FIXTURES.rglob("run.json"), *FIXTURES.rglob("multirun.yaml")]:
        text = file.read_text().replace(str(FIXTURES), PLACEHOLDER)
        file.write_text(text.replace(sys.argv[1], "/release"))
