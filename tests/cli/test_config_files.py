"""A user's YAML files, as people write them."""

import pytest

from vitmask.cli.compose import compose
from vitmask.cli.main import main

BODY = "defaults:\n  - override /augment: crop_flip\noptim:\n  lr: 3e-4\n"
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(30))


def composed(folder, choice, text):
    group, _, name = choice.lstrip("+").partition("=")
    (folder / group).mkdir()
    (folder / group / f"{name}.yaml").write_bytes(text.encode())
    return compose(["--config-dir", str(folder), choice])


@pytest.mark.parametrize(
    "text",
    [
        BODY,
        f"---\n# @package _global_\n{BODY}",
        f"\ufeff# @author A B C\n# @package _global_\n---\n{BODY}...\n".replace("\n", "\r\n"),
    ],
)
def test_an_experiment_needs_no_package_line_in_the_first_place(text, tmp_path):
    config = composed(tmp_path, "experiment=mine", text)
    assert (config["optim"]["lr"], config["augment"]["flip"]) == (3e-4, 0.5)


@pytest.mark.parametrize(
    ("choice", "text", "flip"),
    [
        ("augment=mine", "flip: 0.9\n", 0.9),
        ("augment=mine", "augment:\n  flip: 0.9\n", 0.9),
        ("+flips=often", "---\n# Nearly always.\n# @package augment\nflip: 0.9\n", 0.9),
        ("augment=mine", "erase: &often 0.9\nmixup: *often\nflip: ${.mixup}\n", 0.9),
        ("+flips=often", "augment: {flip: 0.9}\n", 0.9),
        ("augment=mine", "---\n# Nothing yet.\n", 0),
    ],
)
def test_the_keys_of_any_group_land_where_they_are_meant(choice, text, flip, tmp_path):
    assert composed(tmp_path, choice, text)["augment"]["flip"] == flip


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("optim:\n\tlr: 1\n", "'\\t' that cannot start"),
        ("optim: [1\nseed: 1\n", "line 2"),
        ("seed: 1\nseed: 2\n", "duplicate key seed"),
        ("seed: 1\n---\nseed: 2\n", "single document"),
        ("seed: \0\n", "not valid YAML"),
        ("optim.lr=1\n", "key: value"),
        ("seed: 1\n".encode("utf-16"), "Save it as UTF-8"),
        (BOMB, "written out"),
        ("a0: x\n" + "".join(f"a{n + 1}: ${{a{n}}}${{.a{n}}}\n" for n in range(40)), "written out"),
        ("a: &a [*a]\n", "alias holds itself"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_broken_file_is_named_with_its_fault(content, message, tmp_path, capfd):
    (file := tmp_path / "experiment" / "mine.yaml").parent.mkdir()
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    assert main(["train", "--config-dir", str(tmp_path), "experiment=mine"]) == 1
    error = capfd.readouterr().err
    assert error.startswith(f"Error: {file} ")
    assert message in error


def test_an_address_serves_in_a_file_too(tmp_path):
    config = composed(tmp_path, "experiment=mine", "defaults:\n  - override /attention: lab/mine.py:Rope\n")
    assert (config["attention"]["name"], config["attention"]["fn"]) == ("custom", "lab/mine.py:Rope")


@pytest.mark.parametrize("choice", ["window_0.5", "window.wide.yaml"])
def test_a_file_with_a_dot_in_its_name_is_no_address(choice, tmp_path):
    (tmp_path / "attention").mkdir()
    (tmp_path / "attention" / f"{choice.removesuffix('.yaml')}.yaml").write_text("name: window\n")
    assert compose([f"--config-dir={tmp_path}", f"attention={choice}"])["attention"]["name"] == "window"
