"""Using what was trained: `load_model`, `vitmask eval RUN_DIR` and `vitmask predict`."""

import csv
import functools
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from tests import datasets
from tests.attention.own_variants import Tempered, alibi
from tests.attention.test_passes import OneKeyHead
from tests.commands import ROOT, checkpoint, own, record, train
from tests.training.extensions import Net
from vitmask import load_model
from vitmask.attention import flex, masked_safe
from vitmask.cli.main import main
from vitmask.errors import WeightsError

CLASSES = ["=1+1", "[bold]b\x1b[0m", "c"]
SCHEDULED = """
import pathlib
pathlib.Path(__file__).with_suffix(".ran").touch()

def scheduled(query, key, value, context=None, power=1.0):
    return (query @ key.mT * context.progress**power).softmax(-1) @ value
"""
WITHOUT_THE_TRAINER = """
import sys
sys.modules.update(dict.fromkeys(["lightning", "hydra", "omegaconf", "wandb", "transformers"]))
import vitmask
assert not vitmask.load_model(sys.argv[1]).training
"""


def scheduled(query, key, value, context=None, power=1.0):
    assert (context.step, context.progress, power) == (4, 1, 2)
    return (query @ key.mT).softmax(-1) @ value


def table(file):
    with file.open(newline="") as lines:
        return list(csv.DictReader(lines))


def predicted(capfd, *arguments):
    capfd.readouterr()
    assert main(["predict", *map(str, arguments)]) == 0
    return capfd.readouterr().out.splitlines()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = datasets.folders(tmp_path_factory.mktemp("data"), CLASSES)
    for number, file in enumerate(root.glob("val/*/*")):  # at the model's size, so that nothing resizes them
        datasets.picture(number, (28, 28), number).save(file, "PNG")
    return root


@pytest.fixture(scope="module")
def run(root, tmp_path_factory):
    changes = ["attention=rope+value_residual", "optim.warmup_steps=0", "optim.ema_decay=0.5"]
    changes += ["data.mean=[0.2,0.2,0.2]", "data.std=[0.1,0.1,0.1]"]
    return train(tmp_path_factory.mktemp("run") / "a=b,c", *datasets.on(root), *changes)


@pytest.fixture(scope="module")
def exported(run):
    assert main(["export", str(run), str(run.with_name("export"))]) == 0
    return run.with_name("export")


@pytest.fixture(scope="module")
def scored(run):
    assert main(["eval", str(run), "data.batch_size=2", f"hydra.run.dir={run.with_name('scored')}"]) == 0
    return run.with_name("scored")


def test_a_run_is_scored_on_its_own_data_and_by_class(run, scored):
    result = {key: value for key, value in record(run)["result"].items() if "ema" not in key}
    assert record(scored)["result"] == pytest.approx(result)
    assert record(scored)["command"][:3] == ["vitmask", "eval", str(run)]
    hits = [row["label"] for row in table(scored / "predictions.csv") if row["label"] == row["prediction"]]
    assert [list(row.values()) for row in table(scored / "classes.csv")] == [
        ["'=1+1", "0", "3", str(hits.count("0")), f"{100 * hits.count('0') / 3:.4f}"],
        [f"'{CLASSES[1]}", "1", "0", "0", ""],
        ["c", "2", "2", str(hits.count("2")), f"{100 * hits.count('2') / 2:.4f}"],
    ]


@pytest.mark.slow
def test_overrides_go_on_top_of_the_run(run, tmp_path, capfd):
    best = run / "checkpoints" / "best.ckpt"
    assert main(["eval", str(best), "model.use_ema=true", f"hydra.run.dir={tmp_path / 'ema'}"]) == 0
    assert record(tmp_path / "ema")["result"]["val/loss"] == pytest.approx(
        record(run)["result"]["val/ema_loss"]
    )
    assert main(["eval", str(run), "data.image_size=42", f"hydra.run.dir={tmp_path / 'larger'}"]) == 0
    assert record(tmp_path / "larger")["preprocessing"]["size"] == [42, 42]
    assert main(["eval", str(run), f"model.weights={best}"]) == 1
    assert "model.weights would be ignored" in capfd.readouterr().err


@torch.no_grad()
def test_a_run_a_checkpoint_and_an_export_load_and_predict_as_eval_does(
    root, run, exported, scored, tmp_path, capfd
):
    rows, bare = table(scored / "predictions.csv"), shutil.copy(run / "checkpoints" / "last.ckpt", tmp_path)
    files = [root / row["file"] for row in rows]
    pixels = torch.from_numpy(np.stack([Image.open(file) for file in files])).permute(0, 3, 1, 2)
    confidences, state = [float(row["confidence"]) for row in rows], torch.get_rng_state()
    for source in (run, bare, exported):
        model = load_model(source)
        assert not any(module.training for module in model.modules())
        shares = model((pixels / 255 - 0.2) / 0.1).softmax(1)
        assert shares.amax(1).tolist() == pytest.approx(confidences, abs=1e-5)
    assert torch.equal(torch.get_rng_state(), state)
    averaged = checkpoint(run)["state_dict_ema"]
    torch.testing.assert_close(load_model(run, ema=True).state_dict(), averaged, rtol=0, atol=0)

    names = ["=1+1", "[bold]b\\x1b[0m", "c"]
    expected = [
        line
        for file, row in zip(files, shares, strict=True)
        for line in [str(file), *(f"  {row[n]:6.1%}  {names[n]}" for n in row.argsort(descending=True))]
    ]
    for source in (run, bare, exported):
        assert predicted(capfd, source, *files) == expected
    assert predicted(capfd, run, "--top", 1, files[0]) == expected[:2]


def test_bad_input_is_named(run, exported, tmp_path, capfd):
    (text := tmp_path / "notes.jpg").write_text("no image")
    for image, message in ((text, "Cannot read"), (tmp_path / "gone.jpg", "There is no image")):
        assert main(["predict", str(run), str(image)]) == 1
        assert f"{message} {image}" in capfd.readouterr().err
    torch.save(checkpoint(run)["state_dict"], tmp_path / "bare.pt")
    shutil.copy(exported / "vitmask.safetensors", tmp_path)
    for path, arguments, message in [
        (tmp_path / "gone", {}, "There is no"),
        (tmp_path / "bare.pt", {}, "with its architecture"),
        (tmp_path, {}, "vitmask.json is missing"),
        (exported, {"ema": True}, "no averaged weights"),
        (run, {"attention": "rope"}, "Pass the class"),
        (run, {"attention": Tempered}, "would be untrained"),
    ]:
        with pytest.raises(WeightsError, match=message):
            load_model(path, **arguments)


@pytest.mark.slow
def test_loading_needs_no_trainer(exported):
    subprocess.run([sys.executable, "-c", WITHOUT_THE_TRAINER, exported], check=True)


def test_code_that_files_name_runs_only_for_a_run_that_lies_where_it_was_trained(root, tmp_path, capfd):
    (file := tmp_path / "mine.py").write_text(SCHEDULED)
    stack = [f"attention=gated+{file}:scheduled", "attention.power=2"]
    run, image = train(tmp_path / "run", *stack, "model.depth=1"), next(root.glob("val/*/*"))
    expected, mark = predicted(capfd, run, image), file.with_suffix(".ran")
    mark.unlink()

    exported = tmp_path / "export"
    assert main(["export", str(run), str(exported)]) == 0
    assert f"vitmask.load_model('{exported}', attention=scheduled)" in capfd.readouterr().out
    for source in (run.rename(tmp_path / "moved"), exported):
        with pytest.raises(WeightsError, match=r"attention=scheduled\)"):
            load_model(source)
        assert load_model(source, attention=scheduled)(torch.randn(1, 3, 28, 28)).shape == (1, 10)
        assert main(["eval", str(source), f"hydra.run.dir={tmp_path / 'scored'}"]) == 1
        capfd.readouterr()
        assert main(["predict", str(source), str(image)]) == 1
        named = shlex.split(capfd.readouterr().err.rpartition(" add ")[2])
    assert not mark.exists()
    assert predicted(capfd, exported, image, *named) == expected


TORCHVISION = [
    "model._target_=torchvision.models.VisionTransformer",
    "model.depth=null",
    "model.image_size=28",
]
TORCHVISION += [f"model.{key}=4" for key in ("patch_size", "hidden_dim", "mlp_dim")]
TORCHVISION += ["model.num_layers=1", "model.num_heads=1"]
OWN = ROOT / "tests" / "attention"


def test_torchvisions_models_need_no_naming(root, tmp_path, capfd):
    run = train(tmp_path / "run", *TORCHVISION, "trainer.max_steps=1")
    assert main(["export", str(run), str(tmp_path / "export")]) == 0
    torch.testing.assert_close(load_model(tmp_path / "export").state_dict(), checkpoint(run)["state_dict"])
    assert len(predicted(capfd, tmp_path / "export", next(root.glob("val/*/*")))) == 1 + 5


@pytest.mark.parametrize(
    ("overrides", "arguments", "hint"),
    [
        ([*own("model", "Net", width=12), "model.depth=null"], {"model": Net}, "model=Net"),
        (
            [f"attention={OWN / 'test_passes.py'}:OneKeyHead"],
            {"attention": OneKeyHead},
            "attention=OneKeyHead",
        ),
        pytest.param([], {"attention": masked_safe}, None, marks=pytest.mark.slow),
        pytest.param(
            [*own("model", "Net"), "model.act._target_=torch.nn.GELU", "model.depth=null"],
            {"model": Net(10, act=torch.nn.GELU())},
            "model=Net.num_classes=10",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            ["attention=flex", f"attention.score_mod={OWN / 'own_variants.py'}:alibi"],
            {"attention": functools.partial(flex, score_mod=alibi)},
            "score_mod=alibi",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_own_code_is_passed_in(overrides, arguments, hint, tmp_path):
    run = train(tmp_path / "run", *overrides, "trainer.max_steps=1")
    assert main(["export", str(run), str(tmp_path / "export")]) == 0
    if hint:
        with pytest.raises(WeightsError, match=hint):
            load_model(tmp_path / "export")
    model = load_model(tmp_path / "export", **arguments)
    torch.testing.assert_close(model.state_dict(), checkpoint(run)["state_dict"], rtol=0, atol=0)
    with torch.no_grad():
        assert model(torch.randn(1, 3, 28, 28)).shape == (1, 10)
