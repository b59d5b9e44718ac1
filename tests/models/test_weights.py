import csv
import json
import os
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from tests import datasets
from tests.commands import ROOT, checkpoint, interrupted, record, resumed, rows, train
from vitmask.cli.main import main
from vitmask.errors import WeightsError
from vitmask.models.build import build_model
from vitmask.models.loading import choose_head, load_weights
from vitmask.models.weights import Weights, read_weights
from vitmask.settings import ModelSettings

PHOTOGRAPHS = Path(os.environ.get("VITMASK_PHOTOGRAPHS", ROOT.parent / "shared" / "imagenet-sample"))
TINY = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2}


def evaluate(directory, weights, *overrides, expect=0):
    arguments = [
        f"model.weights={weights}",
        "trainer.accelerator=cpu",
        f"hydra.run.dir={directory}",
        *overrides,
    ]
    assert main(["eval", *arguments]) == expect
    return [] if expect else list(csv.DictReader((directory / "predictions.csv").read_text().splitlines()))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"))


@pytest.fixture
def val_only(tmp_path):
    for name, content, label in datasets.images("val"):
        datasets.write(tmp_path / "data" / "val" / datasets.WNIDS[label] / name, content)
    return tmp_path / "data"


def assert_predicts_as(found, root, logits_of):
    assert [int(row["label"]) for row in found] == [0, 0, 0, 701, 701]
    for row in found:
        probabilities = logits_of(Image.open(root / row["file"])).softmax(-1)[0]
        assert int(row["prediction"]) == probabilities.argmax()
        assert float(row["confidence"]) == pytest.approx(probabilities.max().item(), rel=0.02)


@torch.no_grad()
def test_a_hugging_face_vit_predicts_as_in_transformers(tmp_path, val_only):
    from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessor

    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 50}
    id2label = dict(enumerate(timm.data.ImageNetInfo().label_descriptions()))
    model = ViTForImageClassification(
        ViTConfig(image_size=32, patch_size=8, id2label=id2label, initializer_range=0.2, **shape)
    )
    for parameter in model.vit.embeddings.parameters():
        parameter /= 1e4  # so that a wrong norm epsilon shows
    processor = ViTImageProcessor(
        size={"height": 32, "width": 32}, image_mean=[0.4, 0.5, 0.6], image_std=[0.2] * 3
    )
    model.eval().save_pretrained(tmp_path / "hf")
    processor.save_pretrained(tmp_path / "hf")
    found = evaluate(tmp_path / "out", tmp_path / "hf", "data=imagenet", f"data.root={val_only}")
    assert_predicts_as(found, val_only, lambda image: model(**processor(image, return_tensors="pt")).logits)


def small_vit(kind, **config):
    import transformers

    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 50}
    return getattr(transformers, kind)(transformers.ViTConfig(image_size=32, patch_size=8, **shape, **config))


@torch.no_grad()
def test_a_hugging_face_head_goes_by_its_own_class_names_and_needs_its_preprocessing(tmp_path, capfd):
    model = small_vit("ViTForImageClassification", id2label={0: "dog", 1: "cat", 2: "bird"})
    model.classifier.bias[0] = 99
    model.save_pretrained(tmp_path / "hf")
    pets = datasets.folders(tmp_path / "pets", ["Dog", "bird", "cat"])
    scoring = tmp_path / "out", tmp_path / "hf", "data=folder", f"data.root={pets}"
    evaluate(*scoring, expect=1)
    assert "Found no preprocessor_config.json" in capfd.readouterr().err
    found = evaluate(*scoring, "data.mean=[0.5,0.5,0.5]", "data.std=[0.5,0.5,0.5]")
    assert [(row["label"], row["prediction"]) for row in found] == [("0", "0")] * 3 + [("1", "0")] * 2
    weights = read_weights(str(tmp_path / "hf"))
    assert choose_head(ModelSettings.parse({}), ["audi", "bmw", "fiat"], weights, training=True).is_new


def test_a_bare_head_is_not_guessed_where_libraries_order_the_classes_differently(tmp_path, capfd):
    torch.save(build_model(ModelSettings.parse({}), 3).state_dict(), tmp_path / "bare.pt")
    root = datasets.folders(tmp_path / "data", ["1", "2", "10"])
    scoring = tmp_path / "out", tmp_path / "bare.pt", "data=folder", f"data.root={root}"
    evaluate(*scoring, expect=1)
    assert "torchvision would put 10 before 2" in capfd.readouterr().err
    assert {row["label"] for row in evaluate(*scoring, "data.classes_are_indices=true")} == {"0", "2"}


@torch.no_grad()
@pytest.mark.parametrize("bare", [False, True])
def test_a_headless_hugging_face_vit_gives_its_features(bare, tmp_path):
    (theirs := small_vit("ViTModel").eval()).save_pretrained(tmp_path)
    design = ModelSettings.parse(read_weights(str(tmp_path)).design)
    torch.save(theirs.state_dict(), tmp_path / "bare.pt")
    weights = read_weights(str(tmp_path / "bare.pt" if bare else tmp_path))
    assert choose_head(design, ["a", "b"], weights, training=True).is_new
    (note,) = load_weights(ours := build_model(design, 2).eval(), weights, new_head=True)
    assert "pooler.dense.weight" in note
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(ours.forward_features(images), theirs(images).last_hidden_state)


@pytest.mark.parametrize("prefix", ["model._orig_mod.", "_orig_mod.model.", "model.module.model.", ""])
def test_wrappers_in_any_order_are_taken_off(prefix, tmp_path):
    saved, loaded = (build_model(ModelSettings.parse({"depth": 1}), 10) for _ in range(2))
    state = {prefix + key.replace(".0.", ".0._orig_mod."): value for key, value in saved.state_dict().items()}
    torch.save({"state_dict": state}, tmp_path / "w.ckpt")
    for model in (torch.nn.ModuleDict({"model": loaded}), loaded):
        load_weights(model, read_weights(str(tmp_path / "w.ckpt")))
        torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_what_the_hub_cache_holds_loads_offline(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def cached(repository, state):
        folder, commit = tmp_path / f"models--{repository.replace('/', '--')}", "a" * 40
        datasets.write(folder / "refs" / "main", commit.encode())
        (snapshot := folder / "snapshots" / commit).mkdir(parents=True)
        torch.save(state, snapshot / "pytorch_model.bin")
        return snapshot

    model = small_vit("ViTForImageClassification")
    (cached("owner/vit", model.state_dict()) / "config.json").write_text(json.dumps(model.config.to_dict()))
    assert torch.equal(read_weights("owner/vit").state["head.weight"], model.classifier.weight)
    evaluate(tmp_path / "out", "owner/vit", expect=1)
    assert "no preprocessor_config.json for owner/vit" in capfd.readouterr().err
    cached("timm/deit_tiny_patch16_224.fb_in1k", {"head.bias": torch.zeros(1000)})
    weights = read_weights("deit_tiny_patch16_224.fb_in1k")
    assert (weights.design["name"], weights.preprocessing["crop_pct"]) == ("deit_tiny_patch16_224", 0.9)
    with pytest.raises(WeightsError, match="your connection"):
        read_weights("owner/other")


@torch.no_grad()
def test_weights_in_timms_hub_format_predict_as_in_timm(tmp_path, val_only):
    from timm.models._hub import save_for_hf

    overlay = {"input_size": (3, 32, 32), "mean": (0.1, 0.5, 0.9), "crop_pct": 0.8}
    model = timm.create_model("vit_tiny_patch16_224", pretrained_cfg_overlay=overlay, **TINY).eval()
    model.head.weight *= 30
    save_for_hf(model, tmp_path / "hub", model_args=TINY, safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    found = evaluate(tmp_path / "out", tmp_path / "hub", "data=imagenet", f"data.root={val_only}")
    assert_predicts_as(found, val_only, lambda image: model(transform(image)[None]))


@pytest.mark.parametrize("shape", ["fixed", pytest.param("native", marks=pytest.mark.slow)])
def test_a_checkpoint_scores_as_it_did_in_training(shape, tmp_path):
    run = train(
        tmp_path / "run",
        f"input={shape}",
        "optim.ema_decay=0.5",
        "model.num_heads=2",
        "trainer.limit_val_batches=1.0",
        "data.sample_val_images=1000",
    )
    final, before = rows(run, "val/top1")[-1], record(run)
    found = evaluate(tmp_path / "out", run, f"input={shape}", "attention=masked_safe", "trainer.devices=2")
    assert [row["file"] for row in found] == [f"val/{index:05d}" for index in range(1000)]
    assert 100 * np.mean([row["label"] == row["prediction"] for row in found]) == pytest.approx(
        final["val/top1"]
    )
    assert rows(tmp_path / "out")[0]["val/loss"] == pytest.approx(final["val/loss"], rel=1e-5)

    evaluate(tmp_path / "ema", run / "checkpoints" / "last.ckpt", f"input={shape}", "model.use_ema=true")
    assert rows(tmp_path / "ema")[0]["val/loss"] == pytest.approx(final["val/ema_loss"], rel=1e-5)
    assert final["val/ema_loss"] != pytest.approx(final["val/loss"], rel=1e-4)
    evaluate(run, run, f"input={shape}")
    assert record(run) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("blocks.1.norm1.bias"), "missing: blocks.1.norm1.bias"),
        (lambda state: state.update(extra=torch.ones(1)), "unused: extra"),
        (lambda state: state.update({"fc_norm.bias": torch.ones(3)}), "of another shape: fc_norm.bias"),
        (lambda state: [state.pop(f"head.{part}") for part in ("weight", "bias")], "no classifier"),
    ],
)
def test_weights_that_do_not_fit_are_an_error(change, message, tmp_path, capfd):
    change(state := build_model(ModelSettings.parse({}), 10).state_dict())
    torch.save({"model": {f"module.{key}": value for key, value in state.items()}}, tmp_path / "w.pth")
    evaluate(tmp_path / "out", tmp_path / "w.pth", expect=1)
    assert message in capfd.readouterr().err
    assert not (tmp_path / "out").exists()


def test_another_number_of_heads_is_noticed(trained, tmp_path, capfd):
    evaluate(tmp_path / "out", trained, "model.num_heads=2", expect=1)
    assert "4 attention heads" in capfd.readouterr().err


def test_a_checkpoint_of_a_newer_format_is_refused(trained, tmp_path, capfd):
    torch.save(checkpoint(trained) | {"format": 99}, tmp_path / "newer.ckpt")
    evaluate(tmp_path / "out", tmp_path / "newer.ckpt", expect=1)
    assert "Upgrade vitmask" in capfd.readouterr().err


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_pickled_code_never_runs(tmp_path):
    torch.save({"state_dict": Trap(str(tmp_path / "sprung"))}, tmp_path / "w.pt")
    with pytest.raises(WeightsError, match="could run code"):
        read_weights(str(tmp_path / "w.pt"))
    assert not (tmp_path / "sprung").exists()


def test_fine_tuning_replaces_only_the_head(trained, tmp_path, capfd):
    first, root = trained, datasets.folders(tmp_path / "data")
    tuned = train(
        tmp_path / "tuned", *datasets.on(root), f"model.weights={first}", "optim.lr=0", "model.img_size=42"
    )
    assert "positions resized from 4x4 to 6x6 patches; a new head for 3 classes" in capfd.readouterr().out
    old, new = checkpoint(first)["state_dict"], checkpoint(tuned)["state_dict"]
    assert {key for key in old if not torch.equal(old[key], new[key])} == {
        "head.weight",
        "head.bias",
        "pos_embed",
    }


def test_a_stopped_run_keeps_a_head_whose_indices_its_classes_were_taken_for(tmp_path):
    """The first release took any numbers for indices, without the key that now says so."""
    torch.save(build_model(ModelSettings.parse({"depth": 2}), 1000).state_dict(), tmp_path / "w.pt")
    overrides = [
        *datasets.on(datasets.folders(tmp_path / "data", "012")),
        f"model.weights={tmp_path / 'w.pt'}",
    ]
    run = interrupted(tmp_path / "run", 2, *overrides, "data.classes_are_indices=true")
    (stored := record(run))["config"]["data"]["classes_are_indices"] = False
    (run / "run.json").write_text(json.dumps(stored))
    assert len(checkpoint(resumed(run))["state_dict"]["head.bias"]) == 1000


def test_square_weights_give_the_same_logits_on_native_input(tmp_path):
    settings = ModelSettings.parse(dict(name="vit_tiny_patch16_224", **TINY))
    square, native = build_model(settings, 5), build_model(settings, 5, native=True)
    load_weights(native, Weights("square", square.state_dict()))
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(native(images), square(images))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["sdpa", "reference", "masked_safe"])
def test_googles_vit_agrees_with_transformers_on_photographs(backend, tmp_path):
    if not (PHOTOGRAPHS / "expected.csv").exists():
        pytest.skip("set VITMASK_PHOTOGRAPHS to a folder of ImageNet photographs with an expected.csv")
    try:
        read_weights(weights := "google/vit-base-patch16-224")
    except WeightsError as error:
        pytest.skip(str(error))
    expected = {
        row["file"]: row for row in csv.DictReader((PHOTOGRAPHS / "expected.csv").read_text().splitlines())
    }
    for name in expected:
        datasets.write(
            tmp_path / "data" / "val" / name.partition("_")[0] / name, (PHOTOGRAPHS / name).read_bytes()
        )
    overrides = ["data=imagenet", f"data.root={tmp_path / 'data'}", "model.name=vit_base_patch16_224"]
    found = evaluate(tmp_path / "out", weights, *overrides, "data.crop_pct=0.875", f"attention={backend}")
    pairs = [(row, expected[Path(row["file"]).name]) for row in found]
    assert all(ours["label"] == theirs["label"] for ours, theirs in pairs)
    assert sum(ours["prediction"] == theirs["prediction"] for ours, theirs in pairs) >= 98


@pytest.mark.slow
@torch.no_grad()
def test_googles_headless_vit_gives_the_features_of_transformers():
    from transformers import ViTModel

    try:
        weights = read_weights(name := "google/vit-base-patch16-224-in21k")
    except WeightsError as error:
        pytest.skip(str(error))
    load_weights(ours := build_model(ModelSettings.parse(weights.design), 2).eval(), weights, new_head=True)
    images = torch.rand(1, 3, 224, 224) * 2 - 1
    expected = ViTModel.from_pretrained(name)(images).last_hidden_state
    torch.testing.assert_close(ours.forward_features(images), expected, rtol=0, atol=1e-4)
