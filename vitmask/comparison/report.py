"""A comparison's files: comparison.json, the tables, the figures, and a report.html that needs no other."""

import base64
import io
import json
import re
import shlex
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jinja2

from vitmask.atomic import atomic_write
from vitmask.comparison import answers, figures, tables
from vitmask.comparison.arms import Group
from vitmask.comparison.statistics import ERROR_RATE
from vitmask.comparison.verdicts import Comparison, Verdict
from vitmask.runs.commands import as_one_value, key_of
from vitmask.runs.directory import model_title
from vitmask.runs.logs import strict
from vitmask.terminal import printable

FORMAT = 1  # of comparison.json
_SET_BY_THE_SWEEP = ("seed", "hydra.mode", "hydra.run.dir", "hydra.sweep.dir", "sweep.max_seeds")


def write_report(comparison: Comparison, folder: Path) -> list[list[figures.Plot]]:
    """Write all the files into `folder`, and return each group's plots."""
    folder.mkdir(parents=True, exist_ok=True)
    _write(folder / "comparison.json", json.dumps(strict(as_json(comparison)), indent=2) + "\n")
    _write(folder / "comparison.csv", tables.as_csv(comparison))
    _write(folder / "comparison.md", tables.as_markdown(comparison))
    _write(folder / "comparison.tex", tables.as_latex(comparison))
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    templates = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    with figures.styled():
        plots = [figures.draw(comparison.within(group), comparison.margin) for group in comparison.groups]
        page = templates.get_template("report.html.jinja").render(
            comparison=comparison,
            sections=list(zip(comparison.groups, plots, strict=True)),
            answers=answers,
            tables=tables,
            as_uri=_as_uri,
            describe=_describe,
            commands=[shlex.join(command) for command in _commands(comparison)],
        )
        _write_pdfs(plots, folder)
    _write(folder / "report.html", page)
    return plots


def as_json(comparison: Comparison) -> dict[str, Any]:
    """The content of comparison.json. docs/comparing.md describes it."""
    return {
        "format": FORMAT,
        "baseline": comparison.baseline,
        "margin": comparison.margin,
        "error_rate": ERROR_RATE,
        "look": comparison.look,
        "backends": {verdict.name: _entry(verdict, comparison.margin) for verdict in comparison.verdicts},
        "left_out": [omission._asdict() | {"path": str(omission.path)} for omission in comparison.omissions],
        "notes": comparison.notes,
    }


def _entry(verdict: Verdict, margin: float) -> dict[str, Any]:
    tuning, evidence = verdict.runs[0].tuning, verdict.evidence
    return {
        "answer": answers.answer_of(verdict),
        "summary": answers.summary_of(verdict),
        "numerics": evidence.verdict,
        "outcome": verdict.outcome,
        "backend": verdict.backend,
        "group": verdict.group.title,
        "compared_with": verdict.group.baseline,
        "best_of": tuning and {tuning.key: tuning.value},
        "error": verdict.error,
        "decided_by": {"explanation": answers.wording_of(evidence).explanation, **evidence.place._asdict()},
        "gradient_error": verdict.probed("gradient_error"),
        "gradient_bias": verdict.probed("gradient_bias"),
        "outcome_explanation": answers.explain_outcome(verdict, margin),
        "seeds": verdict.seeds,
        "seeds_needed": verdict.seeds_needed,
        "top1": verdict.mean("val/top1"),
        "top1_difference": verdict.top1 and asdict(verdict.top1.difference),
        "val_loss": verdict.mean("val/loss"),
        "val_loss_difference": verdict.val_loss and asdict(verdict.val_loss),
        "largest_loss_gap": verdict.largest_gap(),
        "parameters": verdict.runs[0].record["parameters"],
        "images_per_second": verdict.speed("images_per_second"),
        "peak_memory_mb": verdict.speed("peak_memory_mb"),
        "runs": [str(run.path) for run in verdict.runs],
    }


def _write(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(printable(text).encode())


def _write_pdfs(plots: list[list[figures.Plot]], folder: Path) -> None:
    for stale in folder.glob("comparison-*.pdf"):
        if re.fullmatch(r"comparison-(curves|gaps|speed|errors|scores)(-\d+)?", stale.stem):
            stale.unlink()
    for number, of_group in enumerate(plots, start=1):
        for plot in of_group:
            suffix = f"-{number}" if len(plots) > 1 else ""
            with atomic_write(folder / f"comparison-{plot.name}{suffix}.pdf") as file:
                plot.figure.savefig(file, format="pdf", metadata={"CreationDate": None})


def _as_uri(plot: figures.Plot) -> str:
    buffer = io.BytesIO()
    plot.figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    plot.figure.set_layout_engine("none")  # it is laid out now, and doing so again takes most of the time
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def _describe(group: Group) -> str:
    """One line on what a group trained, and on what machine."""
    run = next(run for runs in group.arms.values() for run in runs if run.started)
    record, devices = run.record, run.record["devices"]
    name = devices["name"] if devices["type"] == "cuda" else f"{devices['type'].upper()} ({devices['name']})"
    machine = f"{devices['per_node'] * devices['nodes']} x {name}, torch {record['versions']['torch']}"
    if run.is_watched:
        what = f"{record['model']['name']} in a loop of your own, {run.last_step:,} steps"
    else:
        data = run.config["data"]
        source = Path(data["_target_"] or data["root"] or "the Fashion-MNIST sample").name
        what = (
            f"{model_title(record)} on {source}, {record['steps']:,} steps of {data['batch_size']:,} images"
        )
    return f"{what} in {run.dtype}; {machine}"


def _commands(comparison: Comparison) -> list[list[str]]:
    """The commands that repeat it: a sweep over the seeds of each arm, and then the comparison."""
    runs = comparison.started_runs()
    if any(run.is_watched for run in runs):
        return list(map(list, dict.fromkeys(tuple(run.record["command"]) for run in runs)))
    seeds = defaultdict(list)
    for run in runs:
        overrides = (part for part in run.record["command"][2:] if key_of(part) not in _SET_BY_THE_SWEEP)
        seeds[tuple(map(as_one_value, overrides))].append(str(run.seed))
    sweeps = [
        ["vitmask", "train", "-m", *settings, f"seed={','.join(own)}", f"hydra.sweep.dir=repeat/{number}"]
        for number, (settings, own) in enumerate(seeds.items(), start=1)
    ]
    options = [f"--baseline={comparison.baseline}"] if comparison.baseline else []
    if tuning := runs[0].tuning:
        options.append(f"--best-of={tuning.key}")
    return [*sweeps, ["vitmask", "compare", "repeat", *options, f"--margin={comparison.margin:g}"]]
