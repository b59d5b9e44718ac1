"""Which output of a head each class gets."""

from dataclasses import replace

import pytest
import torch
from timm.data import ImageNetInfo

from tests import datasets
from tests.commands import checkpoint, train
from tests.datasets import DESCRIPTIONS, WNIDS
from vitmask.cli.main import main
from vitmask.data.classes import head_indices, imagenet_classes, readable_names
from vitmask.data.factory import open_dataset
from vitmask.errors import WeightsError
from vitmask.models.loading import choose_head
from vitmask.models.weights import Weights
from vitmask.settings import DataSettings, ModelSettings

IN_WORDS = ImageNetInfo().label_descriptions()
SHORT = [text.partition(",")[0] for text in IN_WORDS]
NUMBERS = [str(number) for number in range(1001)]
IMAGENET_WEIGHTS = Weights("w.pt", {"head.bias": torch.zeros(1000)})


@pytest.mark.parametrize("head", [None, imagenet_classes(), IN_WORDS, SHORT])
@pytest.mark.parametrize(
    ("classes", "indices"),
    [
        (WNIDS, [0, 217, 701]),
        (DESCRIPTIONS, [0, 217, 701]),
        (["english_springer", "n01440764-tench"], [217, 0]),
        (SHORT, list(range(1000))),
        (NUMBERS[:1000], list(range(1000))),
        (["0", "1", "2"], None),
        (["10", "20", "50"], None),
        (NUMBERS[1:], None),  # the devkit's ids
        (sorted(f"{name} " * (1 + SHORT[:i].count(name)) for i, name in enumerate(SHORT)), None),
        (["crane", "tench"], None),  # the bird or the machine?
        (["cat", "dog"], None),
        ([f"product_{number:04d}" for number in range(1000)], None),
    ],
)
def test_classes_find_their_outputs_in_imagenets_head(classes, indices, head):
    assert head_indices(classes, 1000, head) == indices


@pytest.mark.parametrize(
    ("classes", "head", "indices"),
    [
        (["cat", "dog"], ["dog", "ant", "Cat"], [2, 0]),
        (["cat", "dog"], ["ant", "bee"], None),
        (["cat", "dog"], ["cat", "cat", "dog"], None),
        (["cat", "dog"], ["0", "1"], None),
        (["3", "5"], NUMBERS[:10], [3, 5]),
        (NUMBERS[:1000], NUMBERS[:1000], list(range(1000))),
        (WNIDS, NUMBERS[:1000], None),
        (["0", "1"], ["ant", "bee"], None),
        (["0", "1"], ["10", "20"], None),
        (WNIDS[::-1], DESCRIPTIONS, [2, 1, 0]),
    ],
)
def test_classes_find_their_outputs_in_another_head(classes, head, indices):
    assert head_indices(classes, len(head), head) == indices


def test_classes_take_a_numbered_head_in_order_only_if_the_user_says_so():
    model, weights = ModelSettings.parse({}), Weights("w", {"head.bias": torch.zeros(2)}, classes=["0", "1"])
    with pytest.raises(WeightsError, match=r"in this order, set data.classes_are_indices=true"):
        choose_head(model, ["cat", "dog"], weights, training=False)
    assert choose_head(model, ["cat", "dog"], weights, training=True).is_new
    assert choose_head(model, ["cat", "dog"], weights, training=False, indexed_heads=[2]).indices == [0, 1]


def test_a_head_trained_on_1000_numbers_is_imagenets_only_if_the_user_says_so():
    model, weights = ModelSettings.parse({}), replace(IMAGENET_WEIGHTS, classes=NUMBERS[:1000])
    with pytest.raises(WeightsError, match=r"ImageNet's classes, set data.classes_are_indices=true"):
        choose_head(model, WNIDS, weights, training=False)
    assert choose_head(model, WNIDS, weights, training=False, indexed_heads=[1000]).indices == [0, 217, 701]
    assert readable_names(weights.classes, 1000) == NUMBERS[:1000]
    assert choose_head(model, NUMBERS[:1000], IMAGENET_WEIGHTS, training=True).is_new


@pytest.mark.slow
def test_a_head_trained_on_1000_numbers_under_imagenets_config_takes_its_names(tmp_path):
    for number in range(1000):
        datasets.write(
            tmp_path / "data" / "train" / str(number) / "a.png", datasets.encoded(datasets.picture(number))
        )
    datasets.write(tmp_path / "data" / "val" / "7" / "a.png", datasets.encoded(datasets.picture(1000)))
    on_it = [*datasets.on(tmp_path / "data"), "data.name=imagenet"]
    assert checkpoint(train(tmp_path / "run", *on_it))["vitmask"]["classes"] == imagenet_classes()
    assert main(["eval", str(tmp_path / "run"), f"hydra.run.dir={tmp_path / 'scored'}"]) == 0


def test_common_names_alone_do_not_keep_imagenets_head_for_fine_tuning():
    model, cars = ModelSettings.parse({}), ["impala", "jaguar", "ram"]
    assert choose_head(model, cars, IMAGENET_WEIGHTS, training=True).outputs == 3
    assert choose_head(model, DESCRIPTIONS, IMAGENET_WEIGHTS, training=True).indices == [0, 217, 701]


def indices_in_imagenets_head(root, **data):
    dataset = open_dataset(
        DataSettings.parse({"name": "folder", "root": str(root), **data}), need_train=False
    )
    options = {"training": False, "indexed_heads": dataset.indexed_heads}
    head = choose_head(ModelSettings.parse({}), dataset.classes, IMAGENET_WEIGHTS, **options)
    return sorted(head.indices[label] for label in dataset.val.labels)


def test_numbered_folders_are_indices_only_if_the_user_says_so(tmp_path):
    datasets.folders(tmp_path, ["0", "217", "701"])
    with pytest.raises(WeightsError, match=r"data.classes_are_indices=true"):
        indices_in_imagenets_head(tmp_path)
    assert indices_in_imagenets_head(tmp_path, classes_are_indices=True) == [0, 0, 0, 701, 701]


@pytest.mark.parametrize(
    ("labels", "data", "indices"),
    [([0, 1, 2], {}, None), ([0, 217, 701], {}, [0, 217, 701]), ([1, 2, 999], {"classes": 3}, [1, 2])],
)
def test_shards_hold_imagenets_indices_if_they_have_all_or_wide_gaps(labels, data, indices, tmp_path):
    members = [(f"{n}.{kind}", str(n).encode()) for n in labels for kind in ("jpg", "cls")]
    datasets.write(tmp_path / "val-0000.tar", datasets.tar_of(members))
    if indices is None:
        with pytest.raises(WeightsError, match=r"data.classes_are_indices=true"):
            indices_in_imagenets_head(tmp_path)
    else:
        assert indices_in_imagenets_head(tmp_path, **data) == indices
