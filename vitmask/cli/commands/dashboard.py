"""`vitmask dashboard`"""

import os

from vitmask.comparison.dashboard import SECTIONS, build_workspace
from vitmask.errors import ConfigError
from vitmask.runs.wandb_access import offline_reason, project_name
from vitmask.terminal import say


def run(project: str | None, entity: str | None, dry_run: bool) -> int:
    workspace = build_workspace(entity or os.environ.get("WANDB_ENTITY", ""), project_name(project))
    if dry_run:
        say(f"{workspace.name}, in the project {workspace.project}, with runs grouped by backend")
        say("\n".join(f"  {name}  {', '.join(metrics)}" for name, metrics in SECTIONS.items()))
        return 0
    if reason := offline_reason():
        raise ConfigError(
            f"A workspace is saved on W&B's server, but W&B is offline because {reason}. "
            "Run `wandb login` and unset WANDB_MODE, or list the panels with --dry-run."
        )
    import wandb

    try:
        workspace.entity = workspace.entity or wandb.Api().default_entity
        say(f"Saved: {workspace.save().url}")
    except Exception as error:
        raise ConfigError(
            f"W&B did not save the workspace: {error}. The project must exist, so log a run to it first."
        ) from error
    return 0
