"""Any of timm's optimisers, with the usual groups that take no weight decay."""

import difflib
from typing import Any

import timm.optim
from torch import nn
from torch.optim import Optimizer

from vitmask.errors import ConfigError
from vitmask.settings import AttentionSettings, OptimSettings, unknown_key

_FUSED = ("adam", "adamw")


def build_optimizer(network: nn.Module, settings: OptimSettings) -> Optimizer:
    name, known = settings.name.lower(), [str(name) for name in timm.optim.list_optimizers()]
    if name.removeprefix("lookahead_") not in known:
        close = " or ".join(difflib.get_close_matches(name, known, cutoff=0))
        raise ConfigError(f"timm has no optimiser called {settings.name}. Did you mean {close}?")
    arguments: dict[str, Any] = {
        key: tuple(value) if isinstance(value, list) else value for key, value in settings.arguments.items()
    }
    if name in _FUSED and "foreach" not in arguments:
        arguments.setdefault("fused", True)
    try:
        return timm.optim.create_optimizer_v2(
            network, name, settings.lr, settings.weight_decay, layer_decay=settings.layer_decay, **arguments
        )
    except (TypeError, ValueError, ImportError, AssertionError, RuntimeError) as error:
        strays = [key for key in arguments if f"unexpected keyword argument '{key}'" in str(error)]
        remedy = (
            unknown_key(f"optim.{strays[0]}")
            if strays
            else "Check the optim keys, and what it needs installed."
        )
        raise ConfigError(f"timm cannot build the optimiser {name}: {error}. {remedy}") from error


def needs_second_derivative(optim: OptimSettings, attention: AttentionSettings) -> bool:
    """Raises if the backend is known to have none."""
    needed = timm.optim.get_optimizer_info(optim.name.lower().removeprefix("lookahead_")).second_order
    if (
        needed
        and attention.name not in ("reference", "custom")
        and attention.arguments.get("kernel") != "math"
    ):
        raise ConfigError(
            f"{optim.name} needs second derivatives. Use attention=reference or attention.kernel=math."
        )
    return needed
