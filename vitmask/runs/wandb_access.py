"""Start a W&B run without ever prompting: online if the user is logged in, otherwise offline."""

import netrc
import os
import shlex
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

_INIT_TIMEOUT = 30


def project_name(configured: str | None) -> str:
    return configured or os.environ.get("WANDB_PROJECT") or "vitmask"


def offline_reason() -> str | None:
    """Why W&B cannot be online, if it cannot."""
    import wandb

    settings = wandb.setup().settings
    if settings.mode in ("offline", "dryrun", "disabled"):
        return f"its mode is set to {settings.mode}"
    if settings.api_key or settings.identity_token_file:
        return None
    with suppress(OSError, netrc.NetrcParseError):
        logins = netrc.netrc(os.path.expanduser(os.environ.get("NETRC", "~/.netrc"))).hosts
        if {(url := urlparse(settings.base_url)).netloc, url.hostname} & set(logins):
            return None
    return "you are not logged in"


def start_run(folder: Path, tell: Callable[[str], None], **identity: Any) -> Any:
    """Tells the user, in one line, where the curves go."""
    os.environ.setdefault("WANDB_SILENT", "true")
    import wandb

    options = {"console": "off", "disable_git": True, "save_code": False}
    reason = offline_reason()
    if reason is None:
        try:
            settings = wandb.Settings(init_timeout=_INIT_TIMEOUT, **options)
            run = wandb.init(dir=folder, resume="allow", settings=settings, **identity)
        except Exception as error:
            reason = f"it did not answer or refused the run ({type(error).__name__})"
            wandb.teardown(exit_code=1)
        else:
            tell(f"W&B: {run.url}")
            return run
    if wandb.setup().settings.mode == "disabled":
        tell("W&B: disabled by WANDB_MODE.")
        return wandb.init(mode="disabled")
    run = wandb.init(dir=folder, mode="offline", settings=wandb.Settings(**options), **identity)
    files = os.path.relpath(Path(run.dir).parent)
    files = str(Path(run.dir).parent) if files.startswith("..") else files
    tell(f"W&B: offline, because {reason}. To upload later: wandb sync {shlex.quote(files)}")
    return run
