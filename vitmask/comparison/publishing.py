"""Log a comparison to W&B, beside the runs that it is about."""

import io
import re
from pathlib import Path
from typing import Any

from PIL import Image

from vitmask.comparison import figures, tables
from vitmask.comparison.verdicts import Comparison
from vitmask.runs.wandb_access import project_name, start_run
from vitmask.terminal import say


def logger_of(comparison: Comparison) -> dict[str, Any]:
    """The `logger` section of its runs' config. A watched run has none."""
    run = next(run for verdict in comparison.verdicts for run in verdict.runs if run.started)
    return {} if run.is_watched else run.record["config"]["logger"]


def publish(comparison: Comparison, plots: list[list[figures.Plot]], folder: Path) -> None:
    import wandb

    logger = logger_of(comparison)
    where = {key: logger.get(key) for key in ("entity", "group")} | {
        "project": project_name(logger.get("project"))
    }
    answers = {
        verdict.name: tables.answer_and_summary(comparison, verdict) for verdict in comparison.verdicts
    }
    rows = [
        [verdict.name, *answers[verdict.name], *tables.row_of(verdict)[1:]] for verdict in comparison.verdicts
    ]
    columns = [tables.COLUMNS[0], "answer", "summary", *tables.COLUMNS[1:]]
    with start_run(folder, say, name="comparison", job_type="comparison", **where) as run:
        run.notes = "\n\n".join(f"{name}: {answer}. {summary}" for name, (answer, summary) in answers.items())
        content = {"comparison/verdicts": wandb.Table(columns=columns, data=rows)}
        content["comparison/report"] = wandb.Html((folder / "report.html").read_text("utf-8"), inject=False)
        for group, group_plots in zip(comparison.groups, plots, strict=True):
            for plot in group_plots:
                with figures.styled():
                    plot.figure.savefig(png := io.BytesIO(), format="png", dpi=130)
                key = re.sub(r"[^\w.=-]+", "_", f"{plot.title} {group.title}".strip())[:150]
                content[f"comparison/{key}"] = wandb.Image(Image.open(png), caption=plot.caption)
        run.log(content)
        for verdict in comparison.verdicts:
            run.summary[f"answer/{verdict.name}"], run.summary[f"summary/{verdict.name}"] = answers[
                verdict.name
            ]
            run.summary[f"numerics/{verdict.name}"] = verdict.numerics.verdict
            run.summary[f"outcome/{verdict.name}"] = verdict.outcome
    wandb.teardown()
