"""Write comparison.json and a report.html that needs no other file."""

import base64
import io
import json
import shlex
from collections import defaultdict
from pathlib import Path

import jinja2

from vitmask.atomic import atomic_write
from vitmask.comparison import figures, tables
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
    with atomic_write(folder / "comparison.json") as file:
        file.write(json.dumps(strict(comparison.plain()), indent=2).encode() + b"\n")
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
    with atomic_write(folder / "report.html") as file:
        file.write(printable(page).encode())
    return plots


def _as_uri(plot: figures.Plot) -> str:
    buffer = io.BytesIO()
    plot.figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def _describe(group: Group) -> str:
    record = next(iter(group.runs.values()))[0].record
    config, devices = record["config"], record["devices"]
    source = config["data"].get("_target_") or config["data"]["root"]
    data = Path(source).name if source else "the Fashion-MNIST sample"
    hardware = devices["name"] if devices["type"] == "cuda" else f"CPU ({devices['name']})"
    return (
        f"{model_title(record)} on {data}, {record['steps']:,} steps of "
        f"{config['data']['batch_size']:,} images in {DTYPE_NAMES[record['precision']]}; "
        f"{devices['per_node'] * devices['nodes']} x {hardware}, torch {record['versions']['torch']}"
    )


def _commands(comparison: Comparison) -> list[str]:
    """A sweep over the seeds of each backend, and then the comparison."""
    seeds = defaultdict(list)
    for run in (run for verdict in comparison.verdicts for run in verdict.runs):
        settings = tuple(
            as_one_value(part)
            for part in run.record["command"][2:]
            if key_of(part) not in ("seed", "hydra.mode", "hydra.run.dir", "hydra.sweep.dir")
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
    lines.append(
        [
            "vitmask",
            "compare",
            "repeat",
            f"--baseline={comparison.baseline}",
            f"--margin={comparison.margin:g}",
        ]
    )
    return [shlex.join(line) for line in lines]
