"""Start a W&B run without ever prompting: online if the user is logged in, otherwise offline."""

import os
import re
import shlex
import subprocess
import sys
import textwrap
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from vitmask.errors import ConfigError
from vitmask.redaction import redacted

_INIT_TIMEOUT = 30


def project_name(configured: str | None) -> str:
    return configured or os.environ.get("WANDB_PROJECT") or "vitmask"


def require_valid_project(configured: str | None) -> None:
    """Raises ConfigError for a project's name that W&B would refuse."""
    if re.fullmatch(r"[\w.-]{1,128}", project := project_name(configured)):
        return  # which spares the import
    import wandb

    try:
        wandb.Settings(project=project)
    except wandb.Error as error:
        team, _, name = project.partition("/")
        remedy = f"For a team's project, set logger.entity={team} logger.project={name}"
        raise ConfigError(
            f"W&B refuses the project's name. {error}. {remedy if team and name else 'Set logger.project'}"
        ) from None


def sync_command(folder: Path) -> str:
    """The shell command that uploads an offline run."""
    relative = os.path.relpath(folder)
    return f"wandb sync {shlex.quote(str(folder) if relative.startswith('..') else relative)}"


def offline_reason() -> str | None:
    """Why W&B cannot be online, if it cannot."""
    import wandb

    settings = wandb.setup().settings
    if settings.mode in ("offline", "dryrun", "disabled"):
        return f"its mode is set to {settings.mode}"
    try:
        return None if wandb.login(prompt=False, verify=False) else "you are not logged in"
    except wandb.Error as error:
        return f"your login cannot be used ({_in_brief(error)})"


def hide_from_trackers() -> None:
    """Redact what W&B and its kin record by themselves: the command line, and the git remote."""
    sys.argv = redacted(sys.argv)
    with suppress(OSError):
        remote = subprocess.run(
            ["git", "config", "remote.origin.url"], capture_output=True, check=False
        ).stdout
        if (hidden := redacted(url := os.fsdecode(remote).strip())) != url:
            os.environ["WANDB_GIT_REMOTE_URL"] = hidden


def start_run(folder: Path, tell: Callable[[str], None], **identity: Any) -> Any:
    """A new W&B run. `identity` goes to `wandb.init`, and `tell` gets one line on where the curves go."""
    os.environ.setdefault("WANDB_SILENT", "true")
    hide_from_trackers()
    import wandb

    identity.setdefault("id", uuid.uuid4().hex[:12])  # WANDB_RUN_ID would put it into another run
    options = {"console": "off", "disable_git": True, "save_code": False}
    reason = offline_reason()
    if reason is None:
        try:
            settings = wandb.Settings(init_timeout=_INIT_TIMEOUT, **options)
            run = wandb.init(dir=folder, resume="allow", settings=settings, **identity)
        except Exception as error:
            reason = f"it did not answer or refused the run ({_in_brief(error)})"
            wandb.teardown(exit_code=1)
        else:
            tell(f"W&B: {run.url}")
            return run
    if wandb.setup().settings.mode == "disabled":
        tell("W&B: disabled by WANDB_MODE.")
        return wandb.init(mode="disabled")
    run = wandb.init(dir=folder, mode="offline", settings=wandb.Settings(**options), **identity)
    tell(f"W&B: offline, because {reason}. To upload later: {sync_command(Path(run.dir).parent)}")
    return run


def _in_brief(error: Exception) -> str:
    return textwrap.shorten(str(error), 200).rstrip(".") or type(error).__name__
