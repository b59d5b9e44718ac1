import numpy as np
import pytest

from tests import datasets
from vitmask.data.factory import open_dataset
from vitmask.errors import DataError
from vitmask.settings import DataSettings
from vitmask.training import ImageDataModule


def opened(root=None, **data):
    return ImageDataModule(root, **data).dataset


def names(split):
    return {split.name(index) for index in range(len(split.labels))}


def test_a_fraction_takes_that_share_of_each_class_and_follows_its_own_seed():
    whole, tenth = opened(), opened(train_fraction=0.1)
    assert np.bincount(tenth.train.labels).tolist() == np.round(np.bincount(whole.train.labels) / 10).tolist()
    assert names(tenth.train) < names(opened(train_fraction=0.2).train)
    assert tenth.train.fingerprint() == opened(train_fraction=0.1).train.fingerprint()
    assert tenth.train.fingerprint() != opened(train_fraction=0.1, subset_seed=1).train.fingerprint()
    assert tenth.val.fingerprint() == whole.val.fingerprint()
    assert len(opened(train_fraction=1e-9).train.labels) == 10


@pytest.mark.parametrize(
    ("classes", "kept"),
    [(2, ["T-shirt/top", "Trouser"]), (["Bag", 3, "Trouser"], ["Trouser", "Dress", "Bag"])],
)
def test_chosen_classes_keep_their_own_images(classes, kept):
    whole, subset = opened(), opened(classes=classes)
    assert subset.classes == kept
    for name, split in subset.splits().items():
        original = whole.splits()[name]
        indices = [index for index, label in enumerate(original.labels) if whole.classes[label] in kept]
        assert [kept[label] for label in split.labels] == [whole.classes[original.labels[i]] for i in indices]
        assert np.array_equal(split.pixels(5), original.pixels(indices[5]))


@pytest.mark.parametrize(("classes", "message"), [(11, "more than the 10"), (["Bags"], "closest are Bag")])
def test_classes_that_are_not_there_are_refused(classes, message):
    with pytest.raises(DataError, match=message):
        opened(classes=classes)


def test_the_test_split_serves_when_it_is_chosen_or_there_is_no_other(tmp_path):
    root = datasets.folders(tmp_path)
    datasets.write(root / "test" / datasets.WNIDS[1] / "a.jpg", datasets.encoded(datasets.picture(0)))
    assert len(opened(root).val.labels) == 5
    assert opened(root, val_split="test").val.labels.tolist() == [1]
    (root / "val").rename(root / "holdout")
    assert "validating on test, as there is no val" in opened(root).summary()
    assert len(opened(root, val_split="holdout").val.labels) == 5
    with pytest.raises(DataError, match="no val split"):
        opened(root, val_split="val")


def test_a_held_out_share_of_each_class_is_never_trained_on(tmp_path):
    whole, held = opened(), opened(val_fraction=0.1)
    assert np.bincount(held.val.labels).tolist() == np.round(np.bincount(whole.train.labels) / 10).tolist()
    assert names(held.train) == names(whole.train) - names(held.val)
    assert names(opened(val_fraction=0.1, train_fraction=0.5).val) == names(held.val)
    assert names(opened(val_fraction=0.1, subset_seed=1).val) != names(held.val)

    root = datasets.folders(tmp_path)
    for tree, fraction, each in ((root, 0.25, 2), (root / "train", 0.01, 1), (root, 0.99, 7)):
        assert np.bincount(opened(tree, val_fraction=fraction).val.labels).tolist() == [each] * 3
    settings = DataSettings.parse({"name": "folder", "root": str(root), "val_fraction": 0.25})
    assert names(open_dataset(settings, need_train=False).val) == names(open_dataset(settings).val)
