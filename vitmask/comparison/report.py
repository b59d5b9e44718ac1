"""A comparison's files: comparison.json, the tables, the figures, and a report.html that needs no other."""

import base64
import io
import json
import shlex
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.backends.backend_pdf import PdfPages

from vitmask.comparison import answers, costs, tables
from vitmask.comparison.arms import Group
from vitmask.comparison.costs import Costs
from vitmask.comparison.figures import results, training
from vitmask.comparison.figures.style import Palette, Plot, styled
from vitmask.comparison.runs import Run
from vitmask.comparison.statistics import ERROR_RATE
from vitmask.comparison.verdicts import Comparison, Verdict
from vitmask.runs.commands import as_one_value, key_of
from vitmask.runs.directory import model_title
from vitmask.runs.logs import strict
from vitmask.runs.results import write_results
from vitmask.terminal import printable

FORMAT = 1  # of comparison.json
_SET_BY_THE_SWEEP = ("seed", "hydra.mode", "hydra.run.dir", "hydra.sweep.dir", "sweep.max_seeds")


def write_report(comparison: Comparison, folder: Path) -> list[Plot]:
    """Write all the files into `folder`, and return the plots."""
    cost, palette = Costs.of(comparison), Palette()
    table = tables.results_of(comparison, cost)
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    templates = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    with styled():
        overall = results.draw(comparison, cost, palette)
        by_group = [training.draw(comparison.within(group), palette) for group in comparison.groups]
        page = templates.get_template("report.html.jinja").render(
            comparison=comparison,
            table=table,
            overall=overall,
            sections=list(zip(comparison.groups, by_group, strict=True)),
            answers=answers,
            costs=costs,
            tables=tables,
            as_uri=_as_uri,
            describe=_describe,
            commands=[shlex.join(command) for command in _commands(comparison)],
        )
        plots = [*overall, *(plot for of_group in by_group for plot in of_group)]
        files = {f"comparison-{plot.name}.png": as_png(plot) for plot in overall}
        for name in {plot.name for plot in plots}:
            files[f"comparison-{name}.pdf"] = _as_pdf(plot for plot in plots if plot.name == name)
    texts = {
        "comparison.json": json.dumps(strict(as_json(comparison)), indent=2) + "\n",
        "comparison.csv": tables.as_csv(comparison, cost),
        "comparison.md": tables.as_markdown(table),
        "comparison.tex": tables.as_latex(table),
        "report.html": page,
    }
    files |= {name: printable(text).encode() for name, text in texts.items()}
    write_results(folder, files, ["comparison-*.pdf", "comparison-*.png"])
    return plots


def as_png(plot: Plot) -> bytes:
    """A picture for a page or a slide. Call it in a `styled` block."""
    plot.figure.savefig(picture := io.BytesIO(), format="png", dpi=220)
    return picture.getvalue()


def as_json(comparison: Comparison) -> dict[str, Any]:
    """The content of comparison.json. docs/comparing.md describes it."""
    cost = Costs.of(comparison)
    return {
        "format": FORMAT,
        "baseline": comparison.baseline,
        "margin": comparison.margin,
        "error_rate": ERROR_RATE,
        "look": comparison.look,
        "speeds_compare": cost.speeds_compare,
        "backends": {
            verdict.name: _entry(verdict, comparison.margin, cost) for verdict in comparison.verdicts
        },
        "left_out": [omission._asdict() | {"path": str(omission.path)} for omission in comparison.omissions],
        "notes": comparison.notes,
    }


def _entry(verdict: Verdict, margin: float, cost: Costs) -> dict[str, Any]:
    tuning, evidence, speed = verdict.runs[0].tuning, verdict.evidence, cost.speed(verdict)
    return {
        "answer": verdict.answer,
        "summary": answers.summary_of(verdict),
        "numerics": evidence.verdict,
        "outcome": verdict.outcome,
        "backend": verdict.group.identities[verdict.arm].backend,
        "group": verdict.group.title,
        "compared_with": verdict.group.baseline,
        "best_of": tuning and {tuning.key: tuning.value},
        "error": verdict.error,
        "decided_by": {"explanation": answers.explain_numerics(verdict), **evidence.place._asdict()},
        "gradient_error": verdict.probed("gradient_error"),
        "gradient_bias": verdict.probed("gradient_bias"),
        "outcome_explanation": answers.explain_outcome(verdict, margin),
        "seeds": verdict.seeds,
        "seeds_needed": verdict.seeds_needed,
        "top1": verdict.mean("val/top1"),
        "copies": verdict.copies,
        "top1_difference": verdict.top1 and asdict(verdict.top1.difference),
        "val_loss": verdict.mean("val/loss"),
        "val_loss_difference": verdict.val_loss and asdict(verdict.val_loss),
        "val_loss_outcome": verdict.loss_outcome,
        "largest_loss_gap": verdict.largest_gap(),
        "parameters": verdict.runs[0].record["parameters"],
        "flops": costs.flops(verdict),
        "images_per_second": speed and speed.mean,
        "images_per_second_std": speed and speed.deviation,
        "peak_memory_mb": costs.peak_memory(verdict),
        "runs": [str(run.path) for run in verdict.runs],
    }


def _as_pdf(plots: Iterable[Plot]) -> bytes:
    """A page for each plot."""
    with PdfPages(document := io.BytesIO(), metadata={"CreationDate": None}) as pages:
        for plot in plots:
            pages.savefig(plot.figure)
    return document.getvalue()


def _as_uri(plot: Plot) -> str:
    buffer = io.BytesIO()
    plot.figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    plot.figure.set_layout_engine("none")  # it is laid out now, and doing so again takes most of the time
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def _describe(group: Group) -> str:
    """One line on what a group ran, and where. If its arms differ in that, it names the first."""
    lines = {arm: _describe_run(runs[0]) for arm, runs in group.arms.items() if runs[0].started}
    arm, line = next(iter(lines.items()))
    return line if len(set(lines.values())) == 1 else f"{arm} is {line}"


def _describe_run(run: Run) -> str:
    record, devices = run.record, run.record["devices"]
    name = devices["name"] if devices["type"] == "cuda" else f"{devices['type'].upper()} ({devices['name']})"
    machine = f"{devices['per_node'] * devices['nodes']} x {name}, torch {record['versions']['torch']}"
    if run.is_watched:
        what = f"{record['model']['name']} in a loop of your own, {run.last_step:,} steps"
    else:
        data = run.config["data"]
        source = Path(data["_target_"] or data["root"] or "the Fashion-MNIST sample").name
        what = f"{model_title(record)} on {source}"
        if not run.is_evaluation:
            what += f", {record['steps']:,} steps of {data['batch_size']:,} images"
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
    kind = runs[0].record["kind"]
    sweeps = [
        ["vitmask", kind, "-m", *settings, f"seed={','.join(own)}", f"hydra.sweep.dir=repeat/{number}"]
        for number, (settings, own) in enumerate(seeds.items(), start=1)
    ]
    options = [f"--baseline={comparison.baseline}"] if comparison.baseline else []
    if tuning := runs[0].tuning:
        options.append(f"--best-of={tuning.key}")
    return [*sweeps, ["vitmask", "compare", "repeat", *options, f"--margin={comparison.margin:g}"]]
