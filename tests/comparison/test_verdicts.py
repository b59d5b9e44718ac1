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
from tests.comparison.test_evidence import assert_short
from vitmask.cli.main import main
from vitmask.comparison.costs import Costs
from vitmask.comparison.report import as_json
from vitmask.comparison.tables import as_markdown, print_comparison, results_of
from vitmask.comparison.verdicts import compare
from vitmask.errors import RunError

START = {"fingerprint": "a", "output": [1.0, 2.0]}


def reported(*arguments, out):
    """comparison.json, from the command."""
    assert main(["compare", *map(str, arguments), f"--out={out}"]) == 0
    return json.loads((out / "comparison.json").read_text())


def compared(folder, **options):
    """The same without the figures, which take most of the command's time."""
    found = as_json(compare([folder], **options))
    assert_short(found["backends"])
    return found


def each(key, folder, **options):
    return {name: backend[key] for name, backend in compared(folder, **options)["backends"].items()}


def own(function):
    return custom("tests/comparison/backends.py", function)


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    overrides = ["seed=3", "attention=reference", "logger.group=it's $(x)", "model.depth=1"]
    return train(tmp_path_factory.mktemp("real"), *overrides)


@pytest.fixture
def make(real, tmp_path):
    """A copy of a real run, with another identity and result. `probe` changes the figures of every site."""

    def copy(name, seed, top1=80.0, *, lr=0.002, steps=4, label=None, probe=None, loss=1.0, **changes):
        directory = tmp_path / "runs" / f"{name}-{seed}-{len(list(tmp_path.glob('runs/*')))}"
        shutil.copytree(real, directory, ignore=shutil.ignore_patterns("checkpoints"))
        about = record(real) | {"steps": steps, "last_step": steps, "validated_step": steps} | changes
        about["config"] |= {"seed": seed, "attention": {"name": name, "label": label}}
        about["config"]["optim"]["lr"] = lr
        (directory / "run.json").write_text(json.dumps(about | {"error": "Out of luck. Try again."}))
        noise = np.random.default_rng(seed).random(steps).tolist()
        metrics = [{"step": step, "train/loss": loss * value} for step, value in enumerate(noise, start=1)]
        metrics.append(rows(real)[-1] | {"step": steps, "val/top1": top1, "val/count": 1000})
        probes = [] if about["status"] == "failed" else rows(real, file="probes.jsonl")
        for site in (site for row in probes for site in row["sites"].values()):
            site |= probe or {}
        for file, content in (("metrics.jsonl", metrics), ("probes.jsonl", probes)):
            (directory / file).write_text("".join(json.dumps(row) + "\n" for row in content))
        return directory

    return copy


def test_real_runs_get_each_answer(tmp_path):
    runs = {
        "sdpa": ("baseline", []),
        "reference": ("luck", ["attention=reference"]),
        "control": ("luck", ["attention=control"]),
        "sigmoid": ("variant", ["attention=sigmoid"]),
        "wrong_key_gradient": ("bug", own("wrong_key_gradient")),
        "detached_variant": ("bug", [*own("detached_variant"), "attention.variant=true"]),
        "blind": ("unknown", ["attention.label=blind", "probes.enabled=false"]),
    }
    for name, (_, overrides) in runs.items():
        train(tmp_path / name, "model.depth=1", *overrides)
    found = compared(tmp_path)["backends"]
    assert each("answer", tmp_path) == {name: answer for name, (answer, _) in runs.items()}
    assert {backend["outcome"] for backend in found.values()} == {"baseline", "inconclusive"}
    scores = [backend["top1"] for backend in found.values()]
    assert scores == sorted(scores, reverse=True)
    decided = found["wrong_key_gradient"]["decided_by"]
    assert "key gradient" in decided["explanation"]
    assert "the key gradient is 1.01 times what it should be" in found["wrong_key_gradient"]["summary"]
    assert (decided["layer"], decided["step"] in (0, 4)) == ("blocks.0.attn", True)
    assert "detached" in found["detached_variant"]["summary"]


@pytest.mark.parametrize(
    ("backend", "numerics"),
    [("reference", "precision")]
    + [
        pytest.param(backend, "rounding", marks=pytest.mark.slow)
        for backend in ("masked_safe", "sdpa", "reference_upcast", "control")
    ],
)
def test_the_textbook_formula_loses_precision_in_bf16_once_scores_grow(backend, numerics, tmp_path):
    shorter = ["trainer.max_steps=60", "optim.warmup_steps=5", "data.batch_size=30"]
    train(tmp_path, f"attention={backend}", "optim.lr=2e-2", "trainer.precision=bf16-mixed", *shorter)
    assert list(each("numerics", tmp_path).values()) == [numerics]


def test_a_run_that_went_non_finite_says_where_and_what_to_do(tmp_path):
    train(tmp_path, "attention=reference", "input=native", "input.mask_queries=true", expect=1)
    found = compared(tmp_path)
    (backend,) = found["backends"].values()
    assert (backend["answer"], backend["decided_by"]["layer"]) == ("non-finite", "blocks.0.attn")
    assert "masked_safe" in backend["summary"]
    assert [run["kind"] for run in found["left_out"]] == ["failed"]


BEYOND = {"budget_used": 5.0, "dtype": "bfloat16", "gradient_error": 0.03}
LOST = {"lost": "query gradient", "lost_error": 0.25, "better": "masked_safe", "better_error": 0.01}


@pytest.mark.parametrize(
    ("probe", "answer", "words"),
    [
        ({"finite": False, "budget_used": None}, "non-finite", "from finite inputs"),
        ({"fault": "Any words.", "fault_kind": "softmax_axis"}, "bug", "Any words."),
        ({"float32_budget_used": 9.0, "float32_is_rounding": False}, "bug", "In float32"),
        (BEYOND | {"is_rounding": False}, "bug", "declare it a variant"),
        (BEYOND | {"is_rounding": False, "cause": "The mask is ignored."}, "bug", "The mask is ignored."),
        (BEYOND | {"is_rounding": False, "judged_against": "reference"}, "bug", "its reference"),
        (BEYOND | {"is_rounding": False, "judged_against": "itself"}, "precision", "in float32"),
        (BEYOND | {"judged_against": "itself", "max_score": None}, "precision", "in float32"),
        (BEYOND | {"is_rounding": True}, "precision", "as masked_safe does"),
        (BEYOND | {"is_rounding": True, "dtype": "float32"}, "precision", "TF32"),
        (BEYOND | {"is_rounding": True} | LOST, "precision", "query gradient is off by 25%"),
        (
            BEYOND | {"is_rounding": True, "rounded_by_autocast": "matmul at a.py, line 1"},
            "precision",
            "a.py",
        ),
        (LOST, "precision", "Use masked_safe, which is off by 1%"),
        ({"judged_against": "itself"}, "variant", "train three"),
    ],
)
def test_what_a_probe_found_decides(probe, answer, words, make, tmp_path):
    make("sdpa", 0), make("reference", 0, probe=probe)
    found = compared(tmp_path)["backends"]["reference"]
    assert found["answer"] == answer
    assert words in found["summary"]


@pytest.mark.parametrize("kind", ["train", "watch"])
@pytest.mark.parametrize(
    ("name", "changes", "answer", "words"),
    [
        ("reference", {}, "luck", "amplified rounding"),
        ("reference", {"start": START | {"output": [1.0, 2.1]}}, "bug", "its output is off by 4.5%"),
        (
            "reference",
            {"start": {"fingerprint": "b", "output": [5.0, 5.0]}},
            "unknown",
            "first weights or batch",
        ),
        ("reference", {"loss": 1.01}, "unknown", "first losses"),
        ("reference", {"start": None}, "luck", "amplified rounding"),
        ("reference", {"start": None, "loss": 1.01}, "unknown", "first losses"),
        ("control", {"loss": 1.01}, "luck", "amplified rounding"),
        ("control", {"start": START | {"fingerprint": "b"}}, "unknown", "first weights or batch"),
        (
            "gated",
            {"start": START | {"output": [5.0, 5.0]}, "loss": 2, "probe": {"judged_against": "itself"}},
            "variant",
            "meant to differ",
        ),
    ],
)
def test_the_start_is_compared_for_the_trainer_and_for_watch(
    kind, name, changes, answer, words, make, tmp_path
):
    make("sdpa", 0, kind=kind, start=START), make(name, 0, 81.0, **{"kind": kind, "start": START} | changes)
    found = compared(tmp_path)["backends"][name]
    assert found["answer"] == answer
    assert words in found["summary"]


@pytest.mark.parametrize(("rate", "words"), [(0.1, "another draw of dropout"), (0.5, "first losses")])
def test_attention_dropout_excuses_other_first_losses_only_at_the_same_rate(rate, words, make, tmp_path):
    make("sdpa", 0, probe={"dropout_p": 0.1}), make("reference", 0, 81.0, probe={"dropout_p": rate}, loss=1.1)
    assert words in each("summary", tmp_path)["reference"]


def test_runs_are_paired_by_seed(make, tmp_path):
    for seed, base in enumerate([70, 80, 75, 85]):
        for name, gain in [("sdpa", 0), ("masked_safe", 0.1 * (seed % 2)), ("reference", -2 - 0.1 * seed)]:
            make(name, seed, base + gain)
    assert each("outcome", tmp_path) == {
        "sdpa": "baseline",
        "masked_safe": "equivalent",
        "reference": "worse",
    }
    assert each("outcome", tmp_path, margin=3)["reference"] == "equivalent"
    assert each("outcome", tmp_path, baseline="reference")["sdpa"] == "better"
    for seed, top1 in enumerate([73, 77, 79, 82]):
        make("control", seed, top1)
    assert each("outcome", tmp_path)["reference"] == "inconclusive"  # rounding alone moves it further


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
    found = reported(tmp_path / "runs", torn, out=tmp_path / "out")
    kinds = {run["path"]: run["kind"] for run in found["left_out"]}
    assert [kinds.pop(str(path)) for path in odd] == ["unfinished", "failed", "unpaired", "unreadable"]
    assert sorted(kinds.values()) == ["duplicate", "unpaired", "unpaired"]
    assert found["backends"]["reference"]["seeds"] == [0]
    for shown in (capfd.readouterr().out, (tmp_path / "out" / "report.html").read_text()):
        assert all(str(path) in shown for path in odd)


def test_a_crashed_backend_is_never_the_baseline_and_shows_its_error(make, real, tmp_path):
    make("sdpa", 0, status="failed"), make("reference", 0), make("masked_safe", 0)
    config = record(real)["config"] | {"attention": {"name": "sinks", "colour": "red"}}
    stub = {"format": 2, "status": "failed", "error": "It takes no colour.", "config": config}
    (unstarted := tmp_path / "runs" / "unstarted").mkdir()
    (unstarted / "run.json").write_text(json.dumps(stub))
    found = compared(tmp_path)
    assert (found["baseline"], found["backends"]["reference"]["seeds"]) == ("masked_safe", [0])
    assert "Out of luck" in found["backends"]["sdpa"]["summary"]
    assert "colour" in found["backends"]["sinks+colour=red"]["summary"]
    assert "probes.enabled" not in json.dumps(found)
    with pytest.raises(RunError, match="sdpa crashed"):
        compare([tmp_path], baseline="sdpa")


def test_at_chance_level_nothing_was_learned(make, tmp_path):
    for seed in range(3):
        make("sdpa", seed, 10.0), make("reference", seed, 10.0)
    found = compared(tmp_path)["backends"]
    assert (found["reference"]["outcome"], found["reference"]["seeds_needed"]) == ("inconclusive", None)
    assert all("nothing was learned" in backend["summary"] for backend in found.values())


def test_a_log_that_was_cut_short_does_not_pass_an_early_score_for_the_last(make, real, tmp_path):
    log = make("sdpa", 0, 11.8) / "metrics.jsonl"
    log.write_text(json.dumps(rows(log.parent)[-1] | {"step": 2}) + "\n")
    found = compared(tmp_path)
    assert found["backends"]["sdpa"]["top1"] == record(real)["result"]["val/top1"] != 11.8
    assert "cut short" in found["notes"][0]


def test_copies_of_training_images_stand_beside_the_score(make, real, tmp_path, capfd):
    make("sdpa", 0, data=record(real)["data"] | {"copies": 1234})
    print_comparison(comparison := compare([tmp_path]))
    assert re.search(r"80\.00 .* 1,234", capfd.readouterr().out)
    assert "| 80.00 | 1,234 |" in as_markdown(results_of(comparison, Costs.of(comparison)))
    assert each("copies", tmp_path) == {"sdpa": 1234}


def test_lost_probes_are_noted(make, tmp_path):
    log = make("sdpa", 0, 80) / "probes.jsonl"
    assert compare([tmp_path]).notes == []
    log.write_bytes(log.read_bytes()[:-30])
    assert "a later fault is not ruled out" in compared(tmp_path)["notes"][0]


def test_best_of_chooses_on_the_first_seeds_and_judges_on_the_rest(make, tmp_path):
    for seed in range(3):
        for lr, usual, mine in [(0.1, 70, 60), (0.2, 75, 70), (0.4, 72, 80)]:
            (
                make("sdpa", seed, usual + seed, lr=lr),
                make("gated", seed, mine + 1.1 * seed + 9 * (seed == 0), lr=lr),
            )
    found = compared(tmp_path, best_of="optim.lr")
    gated = found["backends"]["gated"]
    assert (gated["best_of"], found["backends"]["sdpa"]["best_of"]) == ({"optim.lr": 0.4}, {"optim.lr": 0.2})
    assert (gated["seeds"], gated["outcome"]) == ([1, 2], "better")
    assert gated["top1_difference"]["mean"] == pytest.approx(5.15)
    assert ["gated" in note for note in found["notes"] if "at the edge" in note] == [True]
    with pytest.raises(RunError, match=r"They differ in optim\.lr"):
        compare([tmp_path], best_of="optim.rate")


def test_the_validation_loss_speaks_where_top1_cannot(make, tmp_path):
    for seed, gain in enumerate([1.0, -1.0, 0.5]):
        make("sdpa", seed)
        log = make("gated", seed, 80 + gain, probe={"judged_against": "itself"}) / "metrics.jsonl"
        *training, last = rows(log.parent)
        last["val/loss"] -= 0.2 + 0.001 * (seed - 1)
        log.write_text("".join(json.dumps(row) + "\n" for row in (*training, last)))
    gated = compared(tmp_path)["backends"]["gated"]
    assert gated["outcome"] == "inconclusive"
    assert "Top-1 cannot tell, but its validation loss is 0.200 lower" in gated["summary"]


def test_watched_runs_and_the_trainers_are_groups_of_their_own(make, tmp_path):
    for name in ("sdpa", "reference"):
        make(name, 0), make(name, 0, kind="watch", config={"optim": {}})
    assert set(each("group", tmp_path).values()) == {"kind=train", "kind=watch"}


def test_a_later_look_is_stricter(make, tmp_path):
    def width(looks):
        (tmp_path / "looks.json").write_text(json.dumps(looks))
        difference = each("top1_difference", tmp_path)["reference"]
        return difference["high"] - difference["low"]

    for seed in range(4):
        make("sdpa", seed), make("reference", seed, 80.0 + seed)
    assert width({"format": 1, "seeds": [[0, 1], [2, 3]]}) > 2 * width({"format": 1, "seeds": [[0, 1, 2, 3]]})
    with pytest.raises(RunError, match="Upgrade vitmask"):
        width({"format": 2})
    with pytest.raises(RunError, match="is damaged"):
        width({"format": 1, "seeds": 3})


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


def test_the_report_stands_alone_stays_small_and_keeps_user_text_as_text(make, real, tmp_path, capfd):
    name = r"=_<script>$\x$[/b]&é"
    make("sdpa", 0, steps=30_000), make("reference", 0, steps=30_000, label=name)
    reported(tmp_path, out=tmp_path)
    assert (tmp_path / "report.html").stat().st_size < 500_000
    page = Page(tmp_path / "report.html")
    assert name in page.text
    *printed, _ = capfd.readouterr().out.splitlines()  # the last line is the report's path
    assert name in "".join(printed)
    assert max(map(len, printed)) <= 80
    assert not page.tags & {"script", "link", "iframe"}
    assert len(page.sources) == 6
    assert [pdf.read_bytes()[:4] for pdf in tmp_path.glob("*.pdf")] == [b"%PDF"] * 6
    with (tmp_path / "comparison.csv").open(encoding="utf-8") as file:
        sizes = {row["backend"]: int(row["parameters"]) for row in csv.DictReader(file)}
    assert sizes[f"'{name}"] == record(real)["parameters"]
    assert r"=\_\<script\>\$\\x\$\[/b\]\&é" in (tmp_path / "comparison.md").read_text("utf-8")
    latex = r"=\_\textless{}script\textgreater{}\$\textbackslash{}x\${[}/b]\&é"
    assert latex in (tmp_path / "comparison.tex").read_text("utf-8")
    for source in page.sources:
        svg = ElementTree.fromstring(base64.b64decode(source.removeprefix("data:image/svg+xml;base64,")))
        assert name in "".join(svg.itertext())


@pytest.mark.slow
def test_the_commands_in_the_report_repeat_the_run(real, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reported(real, out=tmp_path)
    for command in re.findall(r"^vitmask (.*)", Page(tmp_path / "report.html").text, re.MULTILINE):
        assert main(shlex.split(command)) == 0
    assert_same_run(repeated := tmp_path / "repeat" / "1" / "reference-seed3", real)
    assert record(repeated)["config"]["logger"]["group"] == "it's $(x)"
