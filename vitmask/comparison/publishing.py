"""Comparing in W&B: a comparison logged beside its runs, and a workspace that overlays the backends."""

import io
import re
from pathlib import Path
from typing import Any

from PIL import Image

from vitmask.comparison import tables
from vitmask.comparison.answers import summary_of
from vitmask.comparison.figures.style import Plot, styled
from vitmask.comparison.report import as_png
from vitmask.comparison.verdicts import Comparison
from vitmask.errors import ConfigError
from vitmask.runs.wandb_access import project_name, start_run
from vitmask.terminal import say

_ERRORS = ["probe/budget_used", "probe/output_error", "probe/gradient_error"]
_ON_A_LOG_SCALE = {*_ERRORS, "probe/max_score", "train/grad_norm"}
SECTIONS = {
    "Does it train as well?": ["train/loss", "val/top1", "val/loss", "val/top5"],
    "Is it the same computation?": [*_ERRORS, "probe/max_score", "probe/entropy"],
    "Optimiser": ["train/grad_norm", "train/lr"],
    "Speed": ["speed/images_per_second", "speed/data_wait_share", "speed/peak_memory_mb"],
}


def logger_of(comparison: Comparison) -> dict[str, Any]:
    """The `logger` section of its runs' config. Only a run of the trainer has one that it uses."""
    run = comparison.started_runs()[0]
    return {} if run.is_watched or run.is_evaluation else run.config["logger"]


def publish(comparison: Comparison, plots: list[Plot], folder: Path) -> None:
    """Log the answers, the plots and the report.html in `folder` as a W&B run, in the group of the others."""
    import wandb

    logger = logger_of(comparison)
    where = {"entity": logger.get("entity"), "group": logger.get("group")}
    rows = [
        {"backend": verdict.name, "answer": verdict.answer, "summary": summary_of(verdict)}
        | {column: cell for column, cell in tables.row_of(verdict).items() if column != "arm"}
        for verdict in comparison.verdicts
    ]
    project = project_name(logger.get("project"))
    with start_run(folder, say, name="comparison", job_type="comparison", project=project, **where) as run:
        run.notes = "\n\n".join(f"{row['backend']}: {row['answer']}. {row['summary']}" for row in rows)
        content = {
            "comparison/verdicts": wandb.Table(columns=list(rows[0]), data=[[*row.values()] for row in rows]),
            "comparison/report": wandb.Html((folder / "report.html").read_text("utf-8"), inject=False),
        }
        for plot in plots:
            with styled():
                picture = Image.open(io.BytesIO(as_png(plot)))
            key = re.sub(r"[^\w.=-]+", "_", f"{plot.title} {plot.group}".strip())[:150]
            content[f"comparison/{key}"] = wandb.Image(picture, caption=plot.caption)
        run.log(content)
        for row in rows:
            for column in ("answer", "summary", "numerics", "outcome"):
                run.summary[f"{column}/{row['backend']}"] = row[column]
    wandb.teardown()


def build_workspace(entity: str, project: str) -> Any:
    """A W&B workspace with a panel for each metric in SECTIONS: a line for each backend, seeds as a band."""
    try:
        import wandb_workspaces.reports.v2 as panels
        import wandb_workspaces.workspaces as workspaces
    except ImportError:
        raise ConfigError("This needs the `dashboard` extra: pip install wandb-workspaces") from None

    def plot(metric: str) -> Any:
        return panels.LinePlot(
            title=metric, x="step", y=[metric], log_y=metric in _ON_A_LOG_SCALE, groupby_rangefunc="minmax"
        )

    return workspaces.Workspace(
        name="vitmask: compare backends",
        entity=entity,
        project=project,
        sections=[
            workspaces.Section(name=name, panels=list(map(plot, metrics)), is_open=True)
            for name, metrics in SECTIONS.items()
        ],
        settings=workspaces.WorkspaceSettings(x_axis="step"),
        runset_settings=workspaces.RunsetSettings(groupby=[workspaces.Config("backend")]),
    )
