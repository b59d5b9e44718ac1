"""Write a comparison's files: its JSON, its table, its figures, and a report.html that needs no other."""

import base64
import io
import json
import re
import shlex
from collections import defaultdict
from pathlib import Path

import jinja2

from vitmask.atomic import atomic_write
from vitmask.comparison import exports, figures, tables
from vitmask.comparison.as_json import plain
from vitmask.comparison.grouping import Group
from vitmask.comparison.numerics import DTYPE_NAMES
from vitmask.comparison.verdicts import Comparison
from vitmask.runs.commands import as_one_value, key_of
from vitmask.runs.directory import model_title
from vitmask.runs.logs import strict
from vitmask.terminal import printable


def write_report(comparison: Comparison, folder: Path) -> list[list[figures.Plot]]:
    """Returns each group's plots."""
    folder.mkdir(parents=True, exist_ok=True)
    texts = {
        "comparison.json": json.dumps(strict(plain(comparison)), indent=2) + "\n",
        "comparison.csv": exports.as_csv(comparison),
        "comparison.md": exports.as_markdown(comparison),
        "comparison.tex": exports.as_latex(comparison),
    }
    for name, text in texts.items():
        _write(folder / name, text)
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    templates = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    with figures.styled():
        plots = [figures.draw(comparison.within(group), comparison.margin) for group in comparison.groups]
        page = templates.get_template("report.html.jinja").render(
            comparison=comparison,
            sections=list(zip(comparison.groups, plots, strict=True)),
            tables=tables,
            as_uri=_as_uri,
            describe=_describe,
            commands=_commands(comparison),
        )
        _write_pdfs(plots, folder)
    _write(folder / "report.html", page)
    return plots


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
    run = next(run for runs in group.runs.values() for run in runs if run.started)
    record, config, devices = run.record, run.record["config"], run.record["devices"]
    hardware = (
        devices["name"] if devices["type"] == "cuda" else f"{devices['type'].upper()} ({devices['name']})"
    )
    machine = f"{devices['per_node'] * devices['nodes']} x {hardware}, torch {record['versions']['torch']}"
    if run.is_watched:
        steps = f"{run.last_step:,} steps in {DTYPE_NAMES[record['precision']]}"
        return f"{record['model']['name']} in a loop of your own, {steps}; {machine}"
    source = config["data"].get("_target_") or config["data"]["root"]
    data = Path(source).name if source else "the Fashion-MNIST sample"
    return (
        f"{model_title(record)} on {data}, {record['steps']:,} steps of "
        f"{config['data']['batch_size']:,} images in {DTYPE_NAMES[record['precision']]}; {machine}"
    )


def _commands(comparison: Comparison) -> list[str]:
    """A sweep over the seeds of each backend, and then the comparison."""
    seeds = defaultdict(list)
    runs = [run for verdict in comparison.verdicts for run in verdict.runs if run.started]
    if any(run.is_watched for run in runs):
        return [
            shlex.join(command) for command in dict.fromkeys(tuple(run.record["command"]) for run in runs)
        ]
    for run in runs:
        settings = tuple(
            as_one_value(part)
            for part in run.record["command"][2:]
            if key_of(part)
            not in ("seed", "hydra.mode", "hydra.run.dir", "hydra.sweep.dir", "sweep.max_seeds")
        )
        seeds[settings].append(str(run.seed))
    lines = [
        [
            "vitmask",
            "train",
            "-m",
            *settings,
            f"seed={','.join(its_seeds)}",
            f"hydra.sweep.dir=repeat/{number}",
        ]
        for number, (settings, its_seeds) in enumerate(seeds.items(), start=1)
    ]
    options = [f"--baseline={comparison.baseline}"] if comparison.baseline else []
    if tuning := runs[0].tuning:
        options.append(f"--best-of={tuning.key}")
    lines.append(["vitmask", "compare", "repeat", *options, f"--margin={comparison.margin:g}"])
    return [shlex.join(line) for line in lines]
