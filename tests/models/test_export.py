import csv
import json
import subprocess
import sys

import pytest
import timm
import torch

from tests import datasets
from tests.commands import checkpoint, custom, own, train
from vitmask.cli.main import main

IN_PLAIN_TIMM = """
import json, sys
sys.modules["vitmask"] = None
import timm
from PIL import Image
model = timm.create_model("local-dir:" + sys.argv[1], pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
logits = [model(transform(Image.open(file))[None])[0] for file in sys.argv[2:]]
print(json.dumps([model.pretrained_cfg["label_names"], [row.softmax(0).max().item() for row in logits]]))
"""


def test_plain_timm_predicts_what_vitmask_does(tmp_path):
    root = datasets.folders(tmp_path / "data")
    for number, file in enumerate(root.glob("val/*/*")):  # at the model's size, so that nothing resizes them
        datasets.picture(number, (28, 28)).save(file, "PNG")
    changes = [
        "model.positions=sincos",
        "data.mean=[0.2,0.4,0.6]",
        "attention=masked_safe",
        "optim.warmup_steps=0",
    ]
    run = train(tmp_path / "run", *datasets.on(root), *changes)
    assert (
        main(["eval", f"model.weights={run}", "data=folder", f"data.root={root}", f"hydra.run.dir={run}"])
        == 0
    )
    assert main(["export", str(run), str(tmp_path / "export")]) == 0
    ours = list(csv.DictReader((run / "predictions.csv").read_text().splitlines()))
    command = [
        sys.executable,
        "-c",
        IN_PLAIN_TIMM,
        tmp_path / "export",
        *(root / row["file"] for row in ours),
    ]
    classes, confidences = json.loads(subprocess.check_output(command))
    assert classes == datasets.WNIDS
    assert confidences == pytest.approx([float(row["confidence"]) for row in ours], abs=2e-6)


@pytest.mark.parametrize(
    "overrides",
    [
        ["input=native"],
        ["model.name=deit_tiny_distilled_patch16_224", "model.img_size=32", "model.act_layer=gelu_tanh"],
        custom("tests/numerics/faulty.py", "attention"),
    ],
    ids=["native", "deit", "a function that is softmax attention"],
)
def test_the_averaged_weights_of_the_best_checkpoint(overrides, tmp_path):
    run = train(tmp_path / "run", *overrides, "optim.ema_decay=0.5", "model.depth=1")
    assert main(["export", str(run / "checkpoints" / "best.ckpt"), str(tmp_path / "export"), "--ema"]) == 0
    model = timm.create_model(f"local-dir:{tmp_path / 'export'}", pretrained=True)
    torch.testing.assert_close(model.state_dict(), checkpoint(run)["state_dict_ema"], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (["model.pre_logits=true"], "model.pre_logits"),
        (["model.norm_eps=1e-12"], "model.norm_eps"),
        ([*own("model", "Net"), "model.depth=null"], "your own"),
        ([*custom("tests/numerics/faulty.py", "attention"), "attention.fault=no_scale"], "softmax attention"),
    ],
)
def test_what_timm_cannot_express_is_refused(overrides, reason, tmp_path, capfd):
    run = train(tmp_path / "run", *overrides)
    assert main(["export", str(run), str(tmp_path / "export")]) == 1
    assert reason in capfd.readouterr().err
    assert list(tmp_path.iterdir()) == [run]
