"""A saved W&B workspace that overlays backends, with seeds as bands."""

from typing import Any

from vitmask.errors import ConfigError

SECTIONS = {
    "Does it train as well?": ["train/loss", "val/top1", "val/loss", "val/top5"],
    "Is it the same computation?": [
        "probe/budget_used",
        "probe/output_error",
        "probe/gradient_error",
        "probe/max_score",
        "probe/entropy",
    ],
    "Optimiser": ["train/grad_norm", "train/lr"],
    "Speed": ["speed/images_per_second", "speed/data_wait_share", "speed/peak_memory_mb"],
}
_LOG_SCALE = {
    "probe/budget_used",
    "probe/output_error",
    "probe/gradient_error",
    "probe/max_score",
    "train/grad_norm",
}


def build_workspace(entity: str, project: str) -> Any:
    try:
        import wandb_workspaces.reports.v2 as panels
        import wandb_workspaces.workspaces as workspaces
    except ImportError:
        raise ConfigError("This needs the `dashboard` extra: pip install wandb-workspaces") from None

    def plot(metric: str) -> Any:
        return panels.LinePlot(
            title=metric, x="step", y=[metric], log_y=metric in _LOG_SCALE, groupby_rangefunc="minmax"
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
