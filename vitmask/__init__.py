"""Train a ViT with any attention, and learn whether a changed curve is a bug, precision or luck."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vitmask.attention import Context, Site, extra_loss, masked_softmax, set_progress, swap_attention
    from vitmask.models.trained import load_model
    from vitmask.numerics.checks.suite import check_attention
    from vitmask.numerics.diff.compare import diff_models
    from vitmask.numerics.gradients import gradient_report
    from vitmask.recording.watch import watch

__all__ = [
    "Context",
    "Site",
    "check_attention",
    "diff_models",
    "extra_loss",
    "gradient_report",
    "load_model",
    "masked_softmax",
    "set_progress",
    "swap_attention",
    "watch",
]

_HOMES = {
    "Context": "vitmask.attention",
    "Site": "vitmask.attention",
    "check_attention": "vitmask.numerics.checks.suite",
    "diff_models": "vitmask.numerics.diff.compare",
    "extra_loss": "vitmask.attention",
    "gradient_report": "vitmask.numerics.gradients",
    "load_model": "vitmask.models.trained",
    "masked_softmax": "vitmask.attention",
    "set_progress": "vitmask.attention",
    "swap_attention": "vitmask.attention",
    "watch": "vitmask.recording.watch",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line starts without torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'vitmask' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
