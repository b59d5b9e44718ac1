import csv
import json
import re
import shlex

import filelock
import numpy as np
import pytest
from matplotlib.colors import to_hex

from tests.commands import record, train
from tests.comparison.test_verdicts import Page, compared, make, real  # noqa: F401
from vitmask.cli.main import main
from vitmask.comparison import tables
from vitmask.comparison.costs import Costs
from vitmask.comparison.figures import results, style, training
from vitmask.comparison.verdicts import compare
from vitmask.runs.results import write_results

# ruff: noqa: F811


def timed(run, *rows):
    """Give a run these rows of speed.jsonl, each as its images per second and its share of the machine."""
    lines = (
        {"step": 1, "speed/images_per_second": rate, "speed/machine_share": share} for rate, share in rows
    )
    (run / "speed.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def figures_of(folder):
    comparison, palette = compare([folder]), style.Palette()
    with style.styled():
        return {plot.name: plot.figure for plot in results.draw(comparison, Costs.of(comparison), palette)}


def test_speeds_are_taken_under_the_load_that_all_arms_had(make, tmp_path):
    timed(make("sdpa", 0), (300, 0.5), (300, 0.52))
    timed(make("sdpa", 1), (320, 0.48))
    timed(make("reference", 0), (248, 0.5), (252, 0.5), (490, 1))  # the job beside it ended
    timed(make("reference", 1), (500, 1))
    found = compared(tmp_path)
    speeds = {
        arm: (each["images_per_second"], each["images_per_second_std"])
        for arm, each in found["backends"].items()
    }
    assert speeds == {"sdpa": (310, pytest.approx(200**0.5)), "reference": (250, None)}
    assert found["speeds_compare"]
    titles = [axes.get_xlabel() for axes in figures_of(tmp_path)["speed"].axes]
    assert titles == ["MFLOPs per image", "Training images per second"]


def test_the_speed_of_growing_images_is_that_of_the_last_size(make, tmp_path):
    grown = record(run := make("sdpa", 0))
    grown["config"]["augment"]["sizes"] = [7, 7, 7, 28]
    (run / "run.json").write_text(json.dumps(grown))
    rates = {grown["steps"] * stage // 4: rate for stage, rate in enumerate([900, 900, 900, 300], 1)}
    lines = (json.dumps({"step": step, "speed/images_per_second": rate}) for step, rate in rates.items())
    (run / "speed.jsonl").write_text("\n".join(lines) + "\n")
    assert compared(tmp_path)["backends"]["sdpa"]["images_per_second"] == 300


@pytest.mark.parametrize(
    ("rows", "threads", "why"),
    [
        ([(300, 0.5), (300, 0.5), (539, 1)], 1, "different loads"),
        ([(262, 1), (539, 1), (300, 1)], 1, "same work"),
        ([(262, None), (539, None), (300, None)], 1, "same work"),
        ([(300, 1), (300, 1), (539, 1)], 2, "threads"),
    ],
)
def test_speeds_under_different_loads_rank_nothing(rows, threads, why, make, real, tmp_path):
    devices = record(real)["devices"] | {"threads": threads}
    for run, row in zip(
        (make("sdpa", 0), make("sdpa", 1), make("reference", 0, devices=devices)), rows, strict=True
    ):
        timed(run, row)
    assert compared(tmp_path)["speeds_compare"] is False
    table = tables.results_of(comparison := compare([tmp_path]), Costs.of(comparison))
    assert why in tables.as_markdown(table)
    assert why in tables.as_latex(table)
    assert [axes.get_xlabel() for axes in figures_of(tmp_path)["speed"].axes] == ["MFLOPs per image"]


def test_a_swept_number_is_on_the_axis_of_one_figure(make, tmp_path):
    for name, best in (("sdpa", 80), ("reference", 70)):
        for place, lr in enumerate((1e-3, 4e-3, 16e-3)):
            make(name, 0, best - place - 1, lr=lr), make(name, 1, best - place + 1, lr=lr)
    (axes,) = figures_of(tmp_path)["sweep"].axes
    assert (axes.get_xlabel(), axes.get_xscale()) == ("optim.lr", "log")
    lines = [line.get_xydata().tolist() for line in axes.lines if line.get_linestyle() != "None"]
    assert lines == [[[1e-3, best], [4e-3, best - 1], [16e-3, best - 2]] for best in (80, 70)]
    bars = [segment[:, 1] for bars in axes.collections for segment in bars.get_segments() if len(segment)]
    assert [np.ptp(bar) for bar in bars] == pytest.approx([2 * 2**0.5] * 6)


def test_the_baseline_lies_on_top_and_a_bug_has_another_colour_than_precision(make, tmp_path):
    make("sdpa", 0)
    for name, is_rounding in (("coarse", True), ("wrong", False)):
        make("reference", 0, label=name, probe={"budget_used": 50, "is_rounding": is_rounding})
    with style.styled():
        plots = {
            plot.name: plot.figure for plot in training.draw(compare([tmp_path]).verdicts, style.Palette())
        }
    assert max(plots["curves"].axes[0].lines, key=lambda line: line.zorder).get_color() == style.INK
    images = {axes.get_title("left"): axes.images[0] for axes in plots["errors"].axes if axes.images}
    colours = {name: to_hex(image.to_rgba(image.get_array())[0, 0]) for name, image in images.items()}
    assert (colours["coarse"], colours["wrong"]) == (style.FAULTS["precision"], style.FAULTS["bug"])
    assert len(set(colours.values())) == 3


def test_a_sweep_of_evaluations_ends_with_a_table_and_a_figure(real, tmp_path, capfd):
    other, sweep = train(tmp_path / "other", "model.depth=1", "trainer.max_steps=1"), tmp_path / "sweep"
    small = ["trainer.accelerator=cpu", "trainer.limit_val_batches=1", f"hydra.sweep.dir={sweep}"]
    assert main(["eval", "-m", f"model.weights={real},{other}", "data.image_size=28,42", *small]) == 0
    assert re.search(r"model.weights +data.image_size +Top-1", capfd.readouterr().out)
    with (sweep / "comparison.csv").open() as file:
        rows = [(float(row["top1_mean"]), int(row["flops"])) for row in csv.DictReader(file)]
    records = [record(file.parent) for file in sweep.glob("*/run.json")]
    assert sorted(rows) == sorted((each["result"]["val/top1"], each["flops"]) for each in records)
    assert (len(rows), len({flops for _, flops in rows})) == (4, 2)
    assert sorted(file.name for file in sweep.glob("*.pdf")) == [
        "comparison-speed.pdf",
        "comparison-sweep.pdf",
    ]


@pytest.mark.slow
def test_the_commands_in_the_report_repeat_the_evaluations(real, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["eval", "-m", str(real), "data.image_size=28,42", "hydra.sweep.dir=first"]) == 0
    for command in re.findall(r"^vitmask (.*)", Page(tmp_path / "first" / "report.html").text, re.MULTILINE):
        assert main(shlex.split(command)) == 0
    assert (tmp_path / "first/comparison.csv").read_text() == (tmp_path / "repeat/comparison.csv").read_text()


def test_a_second_evaluation_never_replaces_the_first(real, tmp_path, capfd):
    def evaluate(*overrides):
        return main(["eval", str(real), *overrides, f"hydra.run.dir={tmp_path}"])

    assert evaluate() == 0
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    assert (evaluate(), evaluate("data.image_size=42")) == (0, 1)
    assert "differs in data.image_size" in capfd.readouterr().err
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_results_that_would_be_replaced_are_kept(tmp_path):
    def files():
        found = (file for file in tmp_path.rglob("[!.]*") if file.is_file())
        return {str(file.relative_to(tmp_path)): file.read_text() for file in found}

    (tmp_path / "notes").write_text("mine")
    for _ in range(2):
        write_results(tmp_path, {"table": b"1", "a.pdf": b"2"}, ["*.pdf"])
    assert files() == {"notes": "mine", "table": "1", "a.pdf": "2"}
    write_results(tmp_path, {"table": b"3"}, ["*.pdf"])
    assert files() == {"notes": "mine", "table": "3", "earlier/1/table": "1", "earlier/1/a.pdf": "2"}


def test_no_other_command_writes_between_reading_the_runs_and_writing_their_report(tmp_path, monkeypatch):
    def is_locked():
        try:
            with filelock.FileLock(tmp_path / ".results.lock", blocking=False):
                return False
        except filelock.Timeout:
            return True

    def write(comparison, folder):
        write_results(folder, {"report.html": b""})
        seen.append(is_locked())

    seen = []
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "run.json").touch()
    monkeypatch.setattr("vitmask.comparison.verdicts.compare", lambda *_: seen.append(is_locked()))
    monkeypatch.setattr("vitmask.comparison.tables.print_comparison", lambda _: None)
    monkeypatch.setattr("vitmask.comparison.report.write_report", write)
    assert main(["compare", str(tmp_path)]) == 0
    assert [*seen, is_locked()] == [True, True, False]
