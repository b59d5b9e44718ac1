"""The docs' snippets run, their links lead somewhere, and their list of keys is whole."""

import importlib
import re
import shlex

import pytest

from tests.commands import QUICK, ROOT, record, rows, train
from vitmask.cli.main import main
from vitmask.comparison.answers import answer_of
from vitmask.comparison.verdicts import compare
from vitmask.settings import Settings
from vitmask.settings.keys import flatten

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("number", range(1, 6))
def test_each_problem_shows_the_failure_and_the_answer(number):
    setup, *problems = (DOCS / "five-problems.md").read_text().split("\n## ")
    code = "\n".join(blocks(setup + problems[number - 1], "python"))
    assert code.count("\nassert ") + code.count("pytest.raises") >= 2
    exec(code, {})


@pytest.mark.parametrize(
    ("page", "result"), [("custom-attention.md", "gradients"), ("attention.md", "model")]
)
def test_python_snippets_run(page, result):
    exec("\n".join(blocks((DOCS / page).read_text(), "python")), names := {})
    assert result in names


def test_a_loop_of_ones_own_gets_its_answer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks((DOCS / "own-loop.md").read_text(), "python")), {})
    assert [answer_of(verdict) for verdict in compare([tmp_path / "runs"]).verdicts] == ["baseline", "luck"]


def test_the_tutorial_leads_from_a_class_to_a_verdict(tmp_path, monkeypatch):
    text = (DOCS / "custom-attention.md").read_text()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_attention.py").write_text(blocks(text, "python")[0])
    for line in "".join(blocks(text, "sh")).splitlines():
        _, *arguments = shlex.split(line.replace("seed=0,1,2", "seed=0"))
        assert main([*arguments, *(QUICK if arguments[0] == "train" else [])]) == 0, line
    assert record(tmp_path / "outputs" / "mine" / "Tempered-seed0")["status"] == "finished"
    assert "Tempered" in (tmp_path / "outputs" / "mine" / "report.html").read_text()
    assert (tmp_path / "outputs" / "maps" / "distance.png").exists()


@pytest.mark.filterwarnings("ignore")
def test_every_way_to_extend_it_works(tmp_path, monkeypatch):
    text = (DOCS / "extending.md").read_text()
    monkeypatch.chdir(tmp_path)
    mine, own_trainer = blocks(text, "python")
    (tmp_path / "mine.py").write_text(mine)
    (tmp_path / "my_configs" / "experiment").mkdir(parents=True)
    (tmp_path / "my_configs" / "experiment" / "short.yaml").write_text(blocks(text, "yaml")[0])
    for number, line in enumerate("".join(blocks(text, "sh")).splitlines()):
        run = train(tmp_path / str(number), *shlex.split(line)[2:])
        assert record(run)["status"] == "finished", line
    assert rows(tmp_path / "0", "weights/norm")
    exec(own_trainer, names := {})
    assert names["trainer"].callback_metrics["val/count"] == 24


def test_the_reference_has_every_public_name():
    text = (DOCS / "api.md").read_text()
    for package in ("vitmask", "vitmask.attention", "vitmask.numerics", "vitmask.training"):
        assert [name for name in importlib.import_module(package).__all__ if f"`{name}" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_every_config_key_is_explained():
    text = (DOCS / "configuration.md").read_text()
    keys = [key for key in flatten(Settings.parse({}).plain()) if not key.endswith(".name")]
    assert [key for key in keys if f"`{key}`" not in text] == []
