"""Models that transformers or timm build, from folders in the Hub's form: start, resume and export."""

import json
import shutil
import sys

import pytest
import timm
import torch
import transformers
from transformers import AutoImageProcessor, AutoModelForImageClassification

from tests import datasets
from tests.commands import checkpoint, interrupted, record, resumed, train
from vitmask import load_model
from vitmask.cli.main import main
from vitmask.errors import WeightsError
from vitmask.models.weights import read_weights

LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VIT = LAYERS | {"intermediate_size": 24, "image_size": 32, "patch_size": 8}
STAGES = {"depths": [1, 1], "hidden_sizes": [8, 16]}
CROPS = {
    "size": {"shortest_edge": 37},
    "crop_size": {"height": 32, "width": 32},
    "image_mean": [0.1, 0.2, 0.3],
}
SQUARE = {"size": {"height": 32, "width": 32}}
FAMILIES = {  # the saved class, its config, its processor and that one's settings
    "dinov2": ("Dinov2Model", LAYERS | {"image_size": 48, "patch_size": 8}, "Bit", CROPS),
    "vit": ("ViTForImageClassification", VIT, "ViT", SQUARE),
    "resnet": ("ResNetForImageClassification", STAGES, "ConvNext", {"size": {"shortest_edge": 32}}),
    "deit": (
        "DeiTForImageClassificationWithTeacher",
        VIT,
        "DeiT",
        CROPS | {"size": {"height": 40, "width": 40}},
    ),
    "beit": ("BeitForMaskedImageModeling", VIT | {"use_relative_position_bias": True}, "Beit", SQUARE),
    "swin": (
        "SwinForImageClassification",
        {"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 4},
        "ViT",
        SQUARE,
    ),
    "clip": (
        "CLIPModel",
        {"vision_config": VIT, "text_config": LAYERS | {"intermediate_size": 8}},
        "CLIP",
        CROPS,
    ),
    "dinov3": ("DINOv3ViTModel", VIT, "ViT", SQUARE),
    "mae": ("ViTMAEModel", VIT, "ViT", SQUARE),
}
IMAGES = torch.randn(2, 3, 32, 32)


def saved(family, folder):
    kind, config, processor, settings = FAMILIES[family]
    model = (kind := getattr(transformers, kind))(kind.config_class(**config, initializer_range=0.2))
    model.save_pretrained(folder, max_shard_size="20KB" if family == "dinov2" else "1GB")
    getattr(transformers, f"{processor}ImageProcessor")(**settings).save_pretrained(folder)
    return model.eval()


def starting_from(folder, root):
    data = ["data=folder", f"data.root={root}", "data.batch_size=4"]
    return [*data, f"model.weights={folder}", "model.depth=null", "optim.warmup_steps=0"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return datasets.folders(tmp_path_factory.mktemp("data"), ["a", "b", "c"])


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("family", "attention"),
    [
        ("dinov2", "masked_safe"),
        ("vit", "sdpa"),
        slow("resnet", "stock"),
        *(slow(family, "masked_safe") for family in ("deit", "beit", "swin", "clip")),
    ],
)
def test_it_trains_resumes_alone_and_goes_back_to_transformers(family, attention, root, tmp_path):
    saved(family, hub := tmp_path / "hub")
    processor = AutoImageProcessor.from_pretrained(hub)
    run = interrupted(tmp_path / "run", 2, *starting_from(hub, root), f"attention={attention}")
    shutil.rmtree(hub)
    folder = tmp_path / "export"
    assert main(["export", str(resumed(run)), str(folder)]) == 0

    theirs = AutoModelForImageClassification.from_pretrained(folder)
    assert theirs.config.id2label == {0: "a", 1: "b", 2: "c"}
    for source in (run, folder):
        torch.testing.assert_close(load_model(source)(IMAGES), theirs(IMAGES).logits, rtol=0, atol=1e-4)
    picture = datasets.picture(0, (90, 60))
    before, after = (
        each(picture, return_tensors="pt").pixel_values
        for each in (processor, AutoImageProcessor.from_pretrained(folder))
    )
    torch.testing.assert_close(after, before)


@torch.no_grad()
@pytest.mark.parametrize(
    ("processor", "settings"),
    [
        ("MobileViT", {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}),
        ("EfficientNet", SQUARE | {"rescale_offset": True, "image_std": [0.4, 0.5, 0.6]}),
    ],
)
def test_a_processor_that_flips_channels_or_normalises_twice_is_followed(processor, settings, tmp_path):
    theirs = saved("resnet", tmp_path)
    (processor := getattr(transformers, f"{processor}ImageProcessor")(**settings)).save_pretrained(tmp_path)
    pixels = torch.randint(256, (1, 3, 32, 32), dtype=torch.uint8)
    mean, std = (torch.tensor(read_weights(str(tmp_path)).preprocessing[key]) for key in ("mean", "std"))
    ours = load_model(tmp_path)((pixels / 255 - mean[:, None, None]) / std[:, None, None])
    expected = theirs(**processor(pixels, return_tensors="pt")).logits
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-5)


@torch.no_grad()
def assert_same_features(ours, theirs):
    torch.testing.assert_close(ours(IMAGES).last_hidden_state.sum(1), theirs(IMAGES).last_hidden_state.sum(1))


def test_a_variant_starts_from_the_librarys_own_features(root, tmp_path, capfd):
    theirs = saved("dinov2", hub := tmp_path / "hub")
    changes = [
        "optim.lr=0",
        "trainer.max_steps=1",
        "model.grad_checkpointing=true",
        "model.drop_path_rate=0.1",
    ]
    run = train(
        tmp_path / "run",
        *starting_from(hub, root),
        *changes,
        "attention=value_residual",
        "optim.layer_decay=0.5",
    )
    assert "a new head for 3 classes" in capfd.readouterr().out
    ours = load_model(run)
    assert ours.config.drop_path_rate == 0.1
    assert_same_features(ours.dinov2, theirs)  # in the first layer, the variant changes nothing
    assert main(["export", str(run), str(tmp_path / "export")]) == 0
    with pytest.raises((OSError, ValueError)):
        AutoModelForImageClassification.from_pretrained(tmp_path / "export")
    train(tmp_path / "typo", *starting_from(hub, root), "model.drop_path=0.1", expect=1)
    assert "Did you mean model.drop_path_rate" in capfd.readouterr().err


@pytest.mark.parametrize("family", ["dinov3", slow("mae")])
def test_a_backbone_for_which_transformers_has_no_classifier_gets_one(family, root, tmp_path):
    theirs = saved(family, hub := tmp_path / "hub")
    theirs.config.mask_ratio = 0.0
    run = train(tmp_path / "run", *starting_from(hub, root), "optim.lr=0", "trainer.max_steps=1")
    assert main(["export", str(run), str(tmp_path / "export")]) == 0
    assert_same_features(load_model(tmp_path / "export").backbone, theirs)


@pytest.mark.parametrize("name", ["test_resnet", slow("levit_128s"), slow("mobilenetv3_small_050")])
def test_any_of_timms_gets_a_new_head_and_keeps_its_size(name, root, tmp_path):
    from timm.models._hub import save_for_hf

    size = {"img_size": 64} if "levit" in name else {}
    model = timm.create_model(name, num_classes=7, pretrained_cfg_overlay={"input_size": (3, 64, 64)}, **size)
    save_for_hf(model, hub := tmp_path / "hub", safe_serialization=True)
    run = train(tmp_path / "run", *starting_from(hub, root), "attention=stock", "trainer.max_steps=1")
    assert record(run)["preprocessing"]["size"] == [64, 64]
    assert main(["export", str(run), str(tmp_path / "export")]) == 0
    theirs = timm.create_model(f"local-dir:{tmp_path / 'export'}", pretrained=True)
    assert (theirs.num_classes, tuple(theirs.pretrained_cfg["input_size"])) == (3, (3, 64, 64))
    torch.testing.assert_close(theirs.state_dict(), checkpoint(run)["state_dict"], rtol=0, atol=0)


def test_no_code_that_a_config_names_is_run(tmp_path):
    saved("dinov2", tmp_path)
    (tmp_path / "remote.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((file := tmp_path / "config.json").read_text())
    config |= {"auto_map": {"AutoConfig": "remote.Config", "AutoModelForImageClassification": "remote.Model"}}
    file.write_text(json.dumps(config | {"_attn_implementation": "no_such_kernel"}))
    assert not any(word in str(read_weights(str(tmp_path)).design) for word in ("remote", "no_such_kernel"))
    for changes, message in [
        ({"model_type": "theirs"}, "never runs a repository's own code"),
        ({"model_type": "bert"}, "no image classifier"),
        ({"hidden_size": 32}, "transformers cannot load"),
    ]:
        file.write_text(json.dumps(config | changes))
        with pytest.raises(WeightsError, match=message):
            read_weights(str(tmp_path))
    assert not (tmp_path / "ran").exists()


def test_without_transformers_only_its_vit_starts(root, tmp_path, monkeypatch, capfd):
    for family in ("dinov2", "vit"):
        saved(family, tmp_path / family)
    monkeypatch.setitem(sys.modules, "transformers", None)
    train(tmp_path / "run", *starting_from(tmp_path / "dinov2", root), expect=1)
    assert "pip install 'vitmask[transformers]'" in capfd.readouterr().err
    run = train(tmp_path / "run", *starting_from(tmp_path / "vit", root), "trainer.max_steps=1")
    assert main(["export", str(run), str(tmp_path / "export")]) == 0
    assert "transformers is not installed" in capfd.readouterr().out
