"""Import the trainer without the libraries that Lightning and timm load and a run never calls.

They are a third of a run's start-up. Code that does import one of them, such as a callback, gets it whole.
"""

from types import ModuleType

from vitmask._compat import standing_in, torchmetrics_deferred
from vitmask.targets import import_and_freeze


def import_task(module: str) -> ModuleType:
    """A module of this package that needs Lightning, such as `train`."""
    with standing_in("wandb", None):  # that import fails, and timm does without it
        import_and_freeze("timm")
    with torchmetrics_deferred():
        return import_and_freeze(f"vitmask.training.{module}")
