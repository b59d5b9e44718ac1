import csv
import json
import subprocess
import sys

import pytest
import timm
import torch

from tests import datasets
from tests.commands import checkpoint, custom, train
from vitmask import load_model
from vitmask.cli.main import main

IMAGES = torch.randn(2, 3, 28, 28)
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
    ],
    ids=["native", "deit"],
)
def test_the_averaged_weights_of_the_best_checkpoint(overrides, tmp_path):
    run = train(tmp_path / "run", *overrides, "optim.ema_decay=0.5", "model.depth=1")
    assert main(["export", str(run / "checkpoints" / "best.ckpt"), str(tmp_path / "export"), "--ema"]) == 0
    model = timm.create_model(f"local-dir:{tmp_path / 'export'}", pretrained=True)
    torch.testing.assert_close(model.state_dict(), checkpoint(run)["state_dict_ema"], rtol=0, atol=0)


def test_a_function_that_is_softmax_attention_is_not_needed_again(tmp_path):
    run = train(tmp_path / "run", *custom("tests/numerics/faulty.py", "attention"), "model.depth=1")
    folder = tmp_path / "export"
    assert main(["export", str(run), str(folder)]) == 0
    torch.testing.assert_close(
        timm.create_model(f"local-dir:{folder}", pretrained=True).eval()(IMAGES), load_model(folder)(IMAGES)
    )


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (["attention=softcap"], "not softcap"),  # whose logits are as good as softmax's so early in training
        (["attention.is_causal=true"], "not sdpa+is_causal"),
        slow(["model.pre_logits=true"], "model.pre_logits"),
        slow(["model.norm_eps=1e-12"], "model.norm_eps"),
        slow(["attention=window", "attention.size=3"], "not window"),
        slow(["attention=rope", "input=native", "input.max_patches=20"], "not rope"),
        slow(["attention=differential", "attention.sites=[-1]"], "not differential"),
        slow([*custom("tests/numerics/faulty.py", "attention"), "attention.fault=no_scale"], "no_scale"),
    ],
)
def test_what_no_library_can_build_loads_in_none(overrides, reason, tmp_path, capfd):
    run = train(tmp_path / "run", *overrides, "model.depth=1", "trainer.max_steps=1")
    folder = tmp_path / "export"
    assert main(["export", str(run), str(folder)]) == 0
    assert reason in capfd.readouterr().out.partition("timm and transformers cannot load it")[2]
    assert sorted(file.name for file in folder.iterdir()) == ["vitmask.json", "vitmask.safetensors"]
    with pytest.raises(FileNotFoundError):
        timm.create_model(f"local-dir:{folder}", pretrained=True)


def test_nothing_is_overwritten_and_a_failed_export_leaves_nothing(tmp_path, capfd):
    run = train(tmp_path / "run", "model.depth=1", "trainer.max_steps=1")
    assert main(["export", str(run), str(run)]) == 1
    assert "is not empty" in capfd.readouterr().err
    (saved := checkpoint(run))["state_dict"]["head.bias"][0] = torch.nan
    torch.save(saved, run / "checkpoints" / "last.ckpt")
    assert main(["export", str(run), str(tmp_path / "export")]) == 1
    assert "was not kept" in capfd.readouterr().err
    assert list(tmp_path.iterdir()) == [run]
