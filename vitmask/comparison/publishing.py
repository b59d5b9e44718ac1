"""Log a comparison to W&B, beside the runs that it is about."""

import io
import re
from pathlib import Path

from PIL import Image

from vitmask.comparison import figures, tables
from vitmask.comparison.verdicts import Comparison
from vitmask.runs.wandb_access import project_name, start_run
from vitmask.terminal import say


def publish(comparison: Comparison, plots: list[list[figures.Plot]], folder: Path) -> None:
    import wandb

    logger = comparison.verdicts[0].runs[0].record["config"]["logger"]
    where = {"project": project_name(logger["project"]), "entity": logger["entity"], "group": logger["group"]}
    rows = [[verdict.name, *tables.row_of(verdict)[1:]] for verdict in comparison.verdicts]
    with start_run(folder, say, name="comparison", job_type="comparison", **where) as run:
        content = {"comparison/verdicts": wandb.Table(columns=tables.COLUMNS, data=rows)}
        content["comparison/report"] = wandb.Html((folder / "report.html").read_text("utf-8"), inject=False)
        for group, group_plots in zip(comparison.groups, plots, strict=True):
            for plot in group_plots:
                with figures.styled():
                    plot.figure.savefig(png := io.BytesIO(), format="png", dpi=130)
                key = re.sub(r"[^\w.=-]+", "_", f"{plot.title} {group.title}".strip())[:150]
                content[f"comparison/{key}"] = wandb.Image(Image.open(png), caption=plot.caption)
        run.log(content)
        for verdict in comparison.verdicts:
            run.summary[f"numerics/{verdict.name}"] = verdict.numerics.verdict
            run.summary[f"outcome/{verdict.name}"] = verdict.outcome
    wandb.teardown()
