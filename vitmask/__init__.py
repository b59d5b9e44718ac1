"""Train a ViT with any attention, and learn whether a changed curve is a bug, precision or luck."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vitmask.attention import Context, Site, masked_softmax, swap_attention
    from vitmask.numerics.checks.suite import check_attention
    from vitmask.numerics.diff.compare import diff_models
    from vitmask.numerics.gradients import gradient_report
    from vitmask.recording.watch import watch

__all__ = [
    "Context",
    "Site",
    "check_attention",
    "diff_models",
    "gradient_report",
    "masked_softmax",
    "swap_attention",
    "watch",
]

_HOMES = {
    "Context": "vitmask.attention",
    "Site": "vitmask.attention",
    "check_attention": "vitmask.numerics.checks.suite",
    "diff_models": "vitmask.numerics.diff.compare",
    "gradient_report": "vitmask.numerics.gradients",
    "masked_softmax": "vitmask.attention",
    "swap_attention": "vitmask.attention",
    "watch": "vitmask.recording.watch",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line starts without torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'vitmask' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
