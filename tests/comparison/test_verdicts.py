import base64
import csv
import json
import re
import shlex
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

from tests.commands import assert_same_run, custom, record, rows, train
from vitmask.cli.main import main
from vitmask.comparison.as_json import plain
from vitmask.comparison.verdicts import compare
from vitmask.errors import RunError

FAULTY = custom("tests/numerics/faulty.py", "attention")


def compared(*arguments, out):
    assert main(["compare", *map(str, arguments), f"--out={out}"]) == 0
    return json.loads((out / "comparison.json").read_text())


def test_correct_backends_are_rounding_and_bugs_are_different(tmp_path, capfd):
    faults = ["no_scale", "wrong_axis", "detached", "subtle_scale", "subtle_backward"]
    for name in ("sdpa", "reference", "masked_safe", "control"):
        train(tmp_path / name, f"attention={name}")
    for fault in ["none", *faults]:
        train(tmp_path / fault, *FAULTY, f"attention.fault={fault}", f"attention.label={fault}")
    train(tmp_path / "blind", "attention.label=blind", "probes.enabled=false")
    found = compared(tmp_path, out=tmp_path)
    expected = dict.fromkeys(
        ["sdpa", "reference", "masked_safe", "control", "none"], "rounding"
    ) | dict.fromkeys(faults, "different")
    assert {name: backend["numerics"] for name, backend in found["backends"].items()} == expected | {
        "blind": "unknown"
    }
    answers = {"rounding": "luck", "different": "bug"}
    assert {name: backend["answer"] for name, backend in found["backends"].items()} == {
        name: answers[numerics] for name, numerics in expected.items()
    } | {"sdpa": "baseline", "blind": "unknown"}
    assert all(". " not in backend["summary"] for backend in found["backends"].values())
    scores = [backend["top1"] for backend in found["backends"].values()]
    assert scores == sorted(scores, reverse=True)
    printed = capfd.readouterr().out.rpartition("Files: ")[2].splitlines()[1:-1]
    assert max(map(len, printed)) <= 80
    assert found["baseline"] == "sdpa"
    assert {backend["outcome"] for backend in found["backends"].values()} == {"baseline", "inconclusive"}
    decided = found["backends"]["subtle_backward"]["decided_by"]
    assert "key gradient" in decided["explanation"]
    assert (decided["layer"][:7], decided["step"] in (0, 4)) == ("blocks.", True)


@pytest.mark.parametrize(
    "sound", ["masked_safe", pytest.param("sdpa,reference_upcast,control", marks=pytest.mark.slow)]
)
def test_the_textbook_formula_loses_precision_in_bf16_once_scores_grow(sound, tmp_path):
    shorter = [
        f"attention=reference,{sound}",
        "seed=0",
        "trainer.max_steps=60",
        "optim.warmup_steps=5",
        "data.batch_size=30",
    ]
    found = json.loads(
        (train(tmp_path, "-m", "experiment=bf16_question", *shorter) / "comparison.json").read_text()
    )
    expected = dict.fromkeys(sound.replace("_upcast", "+upcast").split(","), "rounding")
    assert {name: backend["numerics"] for name, backend in found["backends"].items()} == expected | {
        "reference": "precision"
    }


def test_a_run_that_went_non_finite_is_the_verdict(tmp_path):
    train(
        tmp_path, "-m", "attention=masked_safe,reference", "input=native", "input.mask_queries=true", expect=1
    )
    found = json.loads((tmp_path / "comparison.json").read_text())
    assert [backend["numerics"] for backend in found["backends"].values()] == ["rounding", "non-finite"]
    assert found["backends"]["reference"]["decided_by"]["layer"] == "blocks.0.attn"
    assert sorted(run["kind"] for run in found["left_out"]) == ["failed", "unpaired"]


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    return train(
        tmp_path_factory.mktemp("real"),
        "seed=3",
        "attention=reference",
        "logger.group=it's $(x)",
        "trainer.limit_val_batches=1.0",
    )


@pytest.fixture
def make(real, tmp_path):
    """A copy of a real run, with another identity and result."""

    def copy(name, seed, top1=80.0, status="finished", lr=0.002, steps=4, label=None):
        directory = tmp_path / "runs" / f"{name}-{seed}-{len(list(tmp_path.glob('runs/*')))}"
        shutil.copytree(real, directory, ignore=shutil.ignore_patterns("checkpoints"))
        about = record(real) | {"status": status, "steps": steps}
        about["config"] |= {"seed": seed, "attention": {"name": name, "label": label}}
        about["config"]["optim"]["lr"] = lr
        about |= {"last_step": steps, "error": "Out of luck. Try again."}
        (directory / "run.json").write_text(json.dumps(about))
        noise = np.random.default_rng([seed, len(name)]).random(steps).tolist()
        lines = [
            f'{{"step": {step}, "train/loss": {loss}, "train/lr": 0.001}}'
            for step, loss in enumerate(noise, start=1)
        ]
        (directory / "metrics.jsonl").write_text(
            "\n".join([*lines, json.dumps(rows(real)[-1] | {"step": steps, "val/top1": top1}), ""])
        )
        if status == "failed":
            (directory / "probes.jsonl").unlink()
        return directory

    return copy


def outcomes(folder, **options):
    return {verdict.name: verdict.outcome for verdict in compare([folder], **options).verdicts}


def test_runs_are_paired_by_seed(make, tmp_path):
    for seed, base in enumerate([70, 80, 75, 85]):
        for name, gain in [("sdpa", 0), ("masked_safe", 0.1 * (seed % 2)), ("reference", -2 - 0.1 * seed)]:
            make(name, seed, base + gain)
    assert outcomes(tmp_path) == {"sdpa": "baseline", "masked_safe": "equivalent", "reference": "worse"}
    assert outcomes(tmp_path, margin=3)["reference"] == "equivalent"
    assert outcomes(tmp_path, baseline="reference")["sdpa"] == "better"
    for seed, top1 in enumerate([73, 77, 79, 82]):
        make("control", seed, top1)
    assert outcomes(tmp_path)["reference"] == "inconclusive"  # rounding alone moves it further


def test_nothing_is_dropped_silently(make, tmp_path, capfd):
    for seed in (0, 1, 2, 2):
        make("sdpa", seed)
    torn = make("reference", 0)
    with (torn / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "tra')
    odd = [
        make("reference", 1, status="running"),
        make("reference", 2, status="failed"),
        make("reference", 9),
        make("reference", 8),
    ]
    (odd[-1] / "run.json").write_text("{")
    found = compared(tmp_path / "runs", torn, out=tmp_path / "out")
    kinds = {run["path"]: run["kind"] for run in found["left_out"]}
    assert [kinds.pop(str(path)) for path in odd] == ["unfinished", "failed", "unpaired", "unreadable"]
    assert sorted(kinds.values()) == ["duplicate", "unpaired", "unpaired"]
    assert found["backends"]["reference"]["seeds"] == [0]
    for shown in (capfd.readouterr().out, (tmp_path / "out" / "report.html").read_text()):
        assert all(str(path) in shown for path in odd)


def test_a_crashed_backend_is_never_the_baseline_and_shows_its_error(make, tmp_path):
    make("sdpa", 0, status="failed"), make("reference", 0), make("masked_safe", 0)
    train(tmp_path / "runs", "-m", "attention=sinks", "attention.colour=red", expect=1)
    found = plain(compare([tmp_path]))
    assert (found["baseline"], found["backends"]["reference"]["seeds"]) == ("masked_safe", [0])
    assert "Out of luck" in found["backends"]["sdpa"]["summary"]
    assert "colour" in found["backends"]["sinks+colour=red"]["summary"]
    assert "probes.enabled" not in json.dumps(found)
    with pytest.raises(RunError, match="sdpa crashed"):
        compare([tmp_path], baseline="sdpa")


def test_at_chance_level_nothing_was_learned(make, tmp_path):
    for seed in range(3):
        make("sdpa", seed, 10.0), make("reference", seed, 10.0)
    found = plain(compare([tmp_path]))["backends"]
    assert (found["reference"]["outcome"], found["reference"]["seeds_needed"]) == ("inconclusive", None)
    assert all("nothing was learned" in backend["summary"] for backend in found.values())


def test_a_log_that_was_cut_short_does_not_pass_an_early_score_for_the_last(make, real, tmp_path):
    log = make("sdpa", 0, 11.8) / "metrics.jsonl"
    log.write_text(json.dumps(rows(log.parent)[-1] | {"step": 2}) + "\n")
    found = plain(compare([tmp_path]))
    assert found["backends"]["sdpa"]["top1"] == record(real)["result"]["val/top1"] != 11.8
    assert "cut short" in found["notes"][0]


def test_lost_probes_are_noted(make, tmp_path):
    log = make("sdpa", 0, 80) / "probes.jsonl"
    assert compare([tmp_path]).notes == []
    log.write_bytes(log.read_bytes()[:-30])
    assert "a later fault is not ruled out" in plain(compare([tmp_path]))["notes"][0]


def test_best_of_chooses_on_the_first_seeds_and_judges_on_the_rest(make, tmp_path):
    for seed in range(3):
        for lr, usual, mine in [(0.1, 70, 60), (0.2, 75, 70), (0.4, 72, 80)]:
            (
                make("sdpa", seed, usual + seed, lr=lr),
                make("gated", seed, mine + 1.1 * seed + 9 * (seed == 0), lr=lr),
            )
    found = plain(compare([tmp_path], best_of="optim.lr"))
    gated = found["backends"]["gated"]
    assert (gated["best_of"], found["backends"]["sdpa"]["best_of"]) == ({"optim.lr": 0.4}, {"optim.lr": 0.2})
    assert (gated["seeds"], gated["outcome"]) == ([1, 2], "better")
    assert gated["top1_difference"]["mean"] == pytest.approx(5.15)
    assert ["gated" in note for note in found["notes"] if "at the edge" in note] == [True]
    with pytest.raises(RunError, match=r"They differ in optim\.lr"):
        compare([tmp_path], best_of="optim.rate")


def test_other_settings_make_groups_or_a_refusal(make, tmp_path, capfd):
    make("sdpa", 0), make("reference", 0, lr=0.5)
    assert main(["compare", str(tmp_path)]) == 1
    assert "reference: optim.lr=0.5" in capfd.readouterr().err
    make("sdpa", 0, 10.0, lr=0.5), make("reference", 0, 81.0)
    found = plain(compare([tmp_path]))["backends"]
    assert found["reference (optim.lr=0.5)"]["top1_difference"]["mean"] == 70
    assert found["reference (optim.lr=0.002)"]["top1_difference"]["mean"] == 1


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_report_stands_alone_and_user_text_stays_text(make, tmp_path, capfd):
    name = r"=_<script>$\x$[/b]&é"
    make("sdpa", 0), make("reference", 0, label=name)
    compared(tmp_path, out=tmp_path)
    page = Page(tmp_path / "report.html")
    assert name in page.text
    assert name in capfd.readouterr().out
    assert not page.tags & {"script", "link", "iframe"}
    assert len(page.sources) == 5
    assert [pdf.read_bytes()[:4] for pdf in tmp_path.glob("*.pdf")] == [b"%PDF"] * 5
    with (tmp_path / "comparison.csv").open(encoding="utf-8") as file:
        assert {row["backend"]: row["parameters"] for row in csv.DictReader(file)}[f"'{name}"] == "111242"
    assert r"=\_\<script\>\$\\x\$\[/b\]\&é" in (tmp_path / "comparison.md").read_text("utf-8")
    latex = r"=\_\textless{}script\textgreater{}\$\textbackslash{}x\${[}/b]\&é"
    assert latex in (tmp_path / "comparison.tex").read_text("utf-8")
    for source in page.sources:
        svg = ElementTree.fromstring(base64.b64decode(source.removeprefix("data:image/svg+xml;base64,")))
        assert name in "".join(svg.itertext())


@pytest.mark.slow
def test_the_commands_in_the_report_repeat_the_run(real, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    compared(real, out=tmp_path)
    for command in re.findall(r"^vitmask (.*)", Page(tmp_path / "report.html").text, re.MULTILINE):
        assert main(shlex.split(command)) == 0
    assert_same_run(repeated := tmp_path / "repeat" / "1" / "reference-seed3", real)
    assert record(repeated)["config"]["logger"]["group"] == "it's $(x)"


def test_the_report_does_not_grow_with_the_run(make, tmp_path):
    make("sdpa", 0, steps=112_603), make("reference", 0, steps=112_603)
    compared(tmp_path, out=tmp_path)
    assert (tmp_path / "report.html").stat().st_size < 500_000
