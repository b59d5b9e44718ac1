"""The docs' snippets run, their links lead somewhere, and their keys and defaults are the config's."""

import importlib
import itertools
import json
import re
import shlex
from pathlib import Path

import pytest
from omegaconf import OmegaConf
from PIL import Image

from tests.commands import QUICK, ROOT, record, rows, train, with_defaults
from vitmask.cli.main import main

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]
DATA_CHOICES = ("sample", "folder", "imagenet")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def section(page, heading=None):
    """The text of a page, or that under one of its headings."""
    text = (DOCS / page).read_text()
    return text.split(f"\n## {heading}\n")[1].split("\n## ")[0] if heading else text


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def run_python(text):
    exec("\n".join(blocks(text, "python")), names := {})
    return names


def save_files(text):
    """Write each block that the reader is told to save."""
    for name, content in re.findall(r"Save\s+this\s+as\s+`(\S+)`.*?```\w+\n(.*?)```", text, re.DOTALL):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)


def commands(text):
    """The arguments of each `vitmask` command in the text."""
    lines = "".join(blocks(text, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("vitmask ")]


def run_quickly(text):
    for command, *arguments in commands(text):
        shortened = with_defaults(QUICK, arguments) if command == "train" else arguments
        assert main([command, *shortened]) == 0, arguments


def answers(directory):
    backends = json.loads(Path(directory, "comparison.json").read_text())["backends"]
    return {name: backend["answer"] for name, backend in backends.items()}


def test_the_tutorials_class_is_checked_trained_and_drawn():
    text = section("custom-attention.md").split("## 5. Compare it")[0]
    save_files(text)
    run_quickly(text.replace("vitmask check", "vitmask check model=vit_micro"))  # fewer shapes to check
    assert Path("outputs/maps/distance.png").exists()


@pytest.mark.slow
def test_the_whole_tutorial_leads_from_a_class_to_an_answer():
    text = section("custom-attention.md")
    save_files(text)
    run_quickly(text)
    assert answers("outputs/mine") == {"sdpa": "baseline", "Tempered": "variant"}
    assert "model" in run_python(text)


@pytest.mark.slow
def test_the_first_tutorial_finds_the_planted_mistakes():
    Path("examples").symlink_to(ROOT / "examples")
    run_quickly(section("getting-started.md", "3. Compare backends"))
    expected = {"sdpa": "baseline", "masked_safe": "luck", "no_scale": "bug", "in_bf16": "precision"}
    assert answers("outputs/slips") == expected


@pytest.fixture
def _tiny_cifar10():
    for split, name, number in itertools.product(("train", "test"), ("cat", "dog"), range(6)):
        (folder := Path("cifar10", split, name)).mkdir(parents=True, exist_ok=True)
        Image.effect_noise((32, 32), 50).save(folder / f"{number:04}.jpg")


@pytest.mark.slow
@pytest.mark.usefixtures("_tiny_cifar10")
def test_a_stack_is_checked_trained_compared_and_exported():
    run_quickly(section("getting-started.md", "5. Try an idea on real images"))
    assert answers("outputs/cifar") == {"sdpa": "baseline", "rope+value_residual": "variant"}
    assert Path("exported/vitmask.safetensors").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("_tiny_cifar10")
def test_swin_trains_on_masked_safe(tmp_path):
    ((_, *overrides),) = commands(section("models.md", "Training torchvision's Swin-T"))
    run = train(tmp_path / "run", *overrides, "model.depth=null", "trainer.max_steps=1", "data.batch_size=2")
    assert len(record(run)["attention"]["sites"]) == 12


def test_a_trained_run_is_scored_loaded_and_exported(tmp_path):
    train(tmp_path / "outputs/first", "probes.enabled=false")
    Image.new("RGB", (40, 30)).save("photo.jpg")
    for heading in ("Evaluating", "Classifying images", "Exporting"):
        assert main(commands(section("models.md", heading))[0]) == 0
    assert run_python(section("models.md", "Loading a model in Python"))["logits"].shape == (1, 10)


def test_a_watched_loop_gets_its_answer():
    text = section("own-loop.md", "Watching a training loop")
    run_python(text)
    assert main([*commands(text)[0], "--out", "report"]) == 0
    assert answers("report") == {"stock": "baseline", "mine": "luck"}


def test_the_fault_in_a_copy_is_found():
    report = run_python(section("own-loop.md", "Finding the fault in a copy"))["report"]
    assert report.first == "encoder.layers.encoder_layer_0.self_attention"
    assert "scale" in report.differences[0].cause


@pytest.mark.filterwarnings("ignore")
def test_a_trainer_of_ones_own_trains():
    trainer = run_python(section("own-loop.md", "With Lightning"))["trainer"]
    assert trainer.callback_metrics["val/count"] == 24


def test_a_loop_of_ones_own_gets_the_extra_loss():
    names = run_python(section("own-loop.md", "Extra losses and schedules"))
    assert names["extra_loss"](names["model"]) > 0


def test_a_backend_is_swapped_in():
    assert run_python(section("attention.md"))["logits"].isfinite().all()


@pytest.mark.parametrize("number", range(1, 6))
def test_each_problem_shows_the_failure_and_the_fix(number):
    setup, *problems = section("precision.md", "Five problems").split("\n### ")
    assert len(re.findall(r"^assert |pytest\.raises", problems[number - 1], re.MULTILINE)) >= 2
    run_python(setup + problems[number - 1])


@pytest.mark.parametrize(
    ("page", "heading", "metric"),
    [
        ("data.md", "Using your own Dataset", "val/top1"),
        ("models.md", "Choosing a model", "val/top1"),
        ("runs.md", "Logging", "val/top1"),
        ("custom-attention.md", "Ideas that need more than one call", "train/drift"),
        ("custom-attention.md", "Projections of your own", "val/top1"),
        ("configuration.md", "Adding your own choices", "val/top1"),
        ("configuration.md", "Adding callbacks", "weights/norm"),
    ],
)
def test_each_way_to_extend_it_works(page, heading, metric, tmp_path):
    text = section(page, heading)
    save_files(text)
    runs = [train(tmp_path / str(number), *command[1:]) for number, command in enumerate(commands(text))]
    assert {record(run)["status"] for run in runs} == {"finished"}
    assert rows(runs[0], metric)


def flattened(config, prefix=""):
    for key, value in config.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def quoted(cell):
    return re.findall(r"`([^`]+)`", cell)


def stated_defaults(data):
    """Each key in the two tables of defaults, with the value that is given for this choice of data."""
    columns = {"Defaults that follow the data": 1 + DATA_CHOICES.index(data), "Other keys": 1}
    stated = []
    for heading, column in columns.items():
        for row in re.findall(r"^\| (`.*)", section("configuration.md", heading), re.MULTILINE):
            cells = row.split("|")
            keys, values = quoted(cells[0]), quoted(cells[column]) or ["null"]
            pairs = zip(keys, values * len(keys) if len(values) == 1 else values, strict=True)
            stated += [f"{key}={value}" for key, value in pairs]
    return dict(flattened(OmegaConf.to_container(OmegaConf.from_dotlist(stated))))


@pytest.mark.parametrize("data", DATA_CHOICES)
def test_every_key_is_listed_with_its_default(data, capsys):
    assert main(["train", f"data={data}", "--cfg", "job"]) == 0
    config = dict(flattened(OmegaConf.to_container(OmegaConf.create(capsys.readouterr().out))))
    stated = stated_defaults(data)
    assert {key: config[key] for key in stated} == stated
    of_lightning = quoted(section("configuration.md", "Lightning's Trainer arguments"))
    assert [key for key in config if key not in [*stated, *of_lightning] and not key.endswith(".name")] == []


def test_the_reference_has_every_public_name():
    text = section("api.md")
    for package in ("vitmask", "vitmask.attention", "vitmask.numerics", "vitmask.training"):
        assert [name for name in importlib.import_module(package).__all__ if f"`{name}" not in text] == []


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target).lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
