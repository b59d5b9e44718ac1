"""Flat folders whose classes are in a CSV."""

import pytest

from tests.datasets import opened, write
from vitmask.errors import DataError

CLASSES = {"007": "apple pie", "008": "crème, brûlée", "009": "apple pie", "010": "crème, brûlée"}


def flat(root, folder="images", names=CLASSES):
    for name in names:
        write(root / folder / f"{name}.jpg", f"{folder}{name}".encode())
    return root


def table(path, start="file,label\n", row='{}.jpg,"{}"\n', classes=CLASSES, encoding="utf-8"):
    rows = (
        row.format(name, label, int(name), number) for number, (name, label) in enumerate(classes.items())
    )
    write(path, (start + "".join(rows)).encode(encoding))


def listing(dataset, *splits):
    return {s.name(i): dataset.classes[label] for s in splits for i, label in enumerate(s.labels)}


def as_in(folder, classes=CLASSES):
    return {f"{folder}/{name}.jpg".removeprefix("./"): label for name, label in classes.items()}


@pytest.mark.parametrize(
    ("start", "row"),
    [
        ("file,label\n", '{}.jpg,"{}"\n'),
        ("", '{}.jpg,"{}"\n'),
        ("\ufeffsep=;\r\nMy desserts;;\r\n;;\r\nSorte;Datei;\r\n", " {1} ;images\\{0}.JPG;\r\n;;\r\n"),
        ("id\tdessert\r", "{2}\t{1}\r"),  # a spreadsheet has dropped the zeros
        (",path,Label,size\n", '{3},/kaggle/input/images/{0}.jpg,"{1}",{3}\n'),
    ],
)
def test_a_table_as_people_save_it(start, row, tmp_path):
    table(flat(tmp_path) / "labels.csv", start, row)
    dataset = opened(tmp_path)
    assert listing(dataset, dataset.train, dataset.val) == as_in("images")
    assert (len(dataset.train.labels), len(dataset.val.labels)) == (2, 2)


@pytest.mark.parametrize(
    ("folder", "file"),
    [
        (".", "labels.csv"),
        ("train", "trainLabels.csv"),
        ("train_images", "train.csv"),
        ("train", "train/a.csv"),
    ],
)
def test_kaggles_unlabelled_test_images_take_no_part(folder, file, tmp_path):
    table(flat(flat(tmp_path, folder), "test") / file)
    table(tmp_path / "test.csv", "id\n", "{}\n")
    table(tmp_path / "sample_submission.csv", row="{}.jpg,0\n")
    dataset = opened(tmp_path)
    assert listing(dataset, dataset.train, dataset.val) == as_in(folder)


def test_splits_come_from_a_column_from_the_files_names_or_from_folders(tmp_path):
    more = {"011": "apple pie", "012": "crème, brûlée"}
    by_column, by_name = (flat(tmp_path / name, names=CLASSES | more) for name in "ab")
    rows = [
        f"{name};{label};{'Valid' if name in more else 'train'}\n" for name, label in (CLASSES | more).items()
    ]
    write(by_column / "all.csv", "".join(rows).encode())
    table(by_name / "train.csv")
    table(by_name / "test.csv", classes=more)
    table(
        flat(flat(by_folder := tmp_path / "c", "train"), "val", more) / "labels.csv", classes=CLASSES | more
    )
    for root, train, val in (
        (by_column, "images", "images"),
        (by_name, "images", "images"),
        (by_folder, "train", "val"),
    ):
        dataset = opened(root)
        assert listing(dataset, dataset.train) == as_in(train)
        assert listing(dataset, dataset.val) == as_in(val, more)
        assert dataset.is_unnamed_test == (root == by_name)


@pytest.mark.parametrize(
    ("file", "row"), [("val/val_annotations.txt", "{}.jpg\t{}\t{}\t0\n"), ("val.csv", "{};{}\n")]
)
def test_a_class_of_two_words_labels_a_flat_validation_folder(file, row, tmp_path):
    for name in ("apple", *CLASSES.values()):
        write(tmp_path / "train" / name / "a.jpg", name.encode())
    table(flat(tmp_path, "val") / file, "", row)
    dataset = opened(tmp_path)
    assert listing(dataset, dataset.val) == as_in("val")


def test_a_folder_called_train_among_others_is_no_split(tmp_path):
    table(flat(flat(tmp_path, "images/train", ["007"]), "images/bus", ["008", "009", "010"]) / "labels.csv")
    assert [len(split.labels) for split in opened(tmp_path).splits().values()] == [2, 2]


def test_a_column_can_be_named_and_folders_need_no_table(tmp_path):
    table(
        flat(flat(tmp_path, "part1", ["007", "008"]), "part2", ["009", "010"]) / "a.csv",
        "id;dx;age\n",
        "{};{};{}\n",
    )
    with pytest.raises(DataError, match=r"it has dx, age. Name one with data.label_column"):
        opened(tmp_path)
    assert opened(tmp_path, label_column="dx").classes == ["apple pie", "crème, brûlée"]
    table(tmp_path / "a.csv", classes={"007": "x", "008": "x", "009": "y", "010": "y"})
    assert opened(tmp_path).classes == ["part1", "part2"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoding": "cp1252"}, "Save it as CSV UTF-8"),
        ({"row": "{}.jpg,{}\n"}, "more cells than its header"),
        ({"classes": CLASSES | {"011": "tart"}}, "not there: 011.jpg"),
        ({"classes": {"1": "tart"} | CLASSES, "row": '{},"{}"\n'}, "not there: 1"),
        ({"classes": {"007": "a", "008": "b"}}, "no label for images/009.jpg"),
        ({"classes": CLASSES | {"009": "#N/A"}}, "no class for '009.jpg'"),
        ({"classes": CLASSES | {"009": "Apple pie"}}, "Spell them alike"),
        ({"classes": CLASSES | {"07": "tart"}}, "two classes"),
    ],
)
def test_a_table_that_would_mislabel_is_refused(options, message, tmp_path):
    table(flat(tmp_path) / "labels.csv", **options)
    with pytest.raises(DataError, match=message):
        opened(tmp_path)
