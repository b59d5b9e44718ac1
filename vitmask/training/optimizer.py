"""Any of timm's optimisers, its learning rate, and the parameters that it leaves frozen or undecayed."""

import copy
import difflib
import inspect
import math
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import timm.optim
from torch import nn
from torch.optim import Optimizer

from vitmask.attention.sites import is_in_backend
from vitmask.errors import ConfigError
from vitmask.models.structure import Usage, layer_numbers, undecayed
from vitmask.settings import OptimSettings
from vitmask.settings.keys import unknown_key
from vitmask.terminal import some_of

_FUSED = ("adam", "adamw")


@dataclass(frozen=True)
class LearningRate:
    """A rate that rises linearly to `optim.lr`, may stay there, and then falls to `optim.min_lr`."""

    optim: OptimSettings
    warmup_steps: int
    steps: float  # infinite for a run with no set end, whose rate stays at the peak

    def after(self, step: int) -> float:
        optim = self.optim
        if step < self.warmup_steps:
            return optim.lr * (step + 1) / self.warmup_steps
        progress = (step - self.warmup_steps) / max(1, self.steps - self.warmup_steps)
        fall = max(0, progress - optim.lr_hold) / (1 - optim.lr_hold)
        left = max(0, 1 - fall) if optim.lr_shape == "linear" else (1 + math.cos(math.pi * fall)) / 2
        return optim.min_lr + (optim.lr - optim.min_lr) * left


def freeze(model: nn.Module, patterns: list[str]) -> None:
    """Stop the parameters from training whose name, or that of a module around them, matches a pattern."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    parts = some_of(dict.fromkeys(name.partition(".")[0] for name in parameters), limit=12)
    for pattern in patterns:
        names = [name for name in parameters if fnmatchcase(f"{name}.", f"{pattern}.*")]
        if not names:
            raise ConfigError(
                f"{pattern!r} in model.freeze matches no parameter. Give names as in named_parameters(), or "
                f"patterns with *. This model's start with {parts}."
            )
        for name in names:
            parameters[name].requires_grad_(False)
    if patterns and not any(parameter.requires_grad for parameter in parameters.values()):
        raise ConfigError(
            f"model.freeze leaves no parameter to train. Leave out one of {parts}, or score the weights as "
            "they are with `vitmask eval`."
        )
    for norm in (module for module in model.modules() if getattr(module, "track_running_stats", False)):
        if (own := list(norm.parameters())) and not any(parameter.requires_grad for parameter in own):
            norm.eval()  # or its statistics would still move


def build_optimizer(
    model: nn.Module,
    settings: OptimSettings,
    usage: Usage | None = None,
    *,
    may_fuse: bool = True,
    resumes: bool = False,
) -> Optimizer:
    """An optimiser that decays only kernels. Layers are those of `group_matcher`, or else the blocks."""
    spared = [name for name in undecayed(model, usage) if not is_in_backend(name)]  # a backend says itself
    needs_layers = settings.layer_decay is not None and not hasattr(model, "group_matcher")
    layers = layer_numbers(model, usage) if needs_layers else None
    if needs_layers and layers is None and not resumes:  # a checkpoint brings its groups
        raise ConfigError(
            f"optim.layer_decay finds no blocks in {type(model).__name__}. Keep them in an nn.ModuleList or "
            "nn.Sequential, define group_matcher() as timm's models do, or leave the key out."
        )
    return timm_optimizer(with_rules(model, spared, layers), settings, may_fuse=may_fuse)


def with_rules(model: nn.Module, spared: Iterable[str], layers: dict[str, int] | None = None) -> nn.Module:
    """A view of the model that tells timm of more parameters to spare, and of each one's layer."""
    view, names = copy.copy(model), {*getattr(model, "no_weight_decay", set)(), *spared}
    vars(view)["no_weight_decay"] = lambda: names
    if layers is not None:
        vars(view)["group_matcher"] = lambda coarse: layers.__getitem__
    return view


def timm_optimizer(model: nn.Module, settings: OptimSettings, *, may_fuse: bool = True) -> Optimizer:
    name, known = settings.name.lower(), [str(name) for name in timm.optim.list_optimizers()]
    if _base_name(settings) not in known:
        close = " or ".join(difflib.get_close_matches(name, known, cutoff=0))
        raise ConfigError(f"timm has no optimiser called {settings.name}. Did you mean {close}?")
    arguments: dict[str, Any] = {
        key: tuple(value) if isinstance(value, list) else value for key, value in settings.arguments.items()
    }
    if may_fuse and name in _FUSED and "foreach" not in arguments:
        arguments.setdefault("fused", True)
    try:
        return timm.optim.create_optimizer_v2(
            model, name, settings.lr, settings.weight_decay, layer_decay=settings.layer_decay, **arguments
        )
    except (TypeError, ValueError, ImportError, AssertionError, RuntimeError) as error:
        strays = _stray_arguments(settings) if isinstance(error, TypeError) else []
        remedy = (
            unknown_key(f"optim.{strays[0]}")
            if strays
            else "Check the optim keys, and what it needs installed."
        )
        raise ConfigError(f"timm cannot build the optimiser {name}: {error}. {remedy}") from error


def needs_second_derivative(settings: OptimSettings) -> bool:
    return timm.optim.get_optimizer_info(_base_name(settings)).second_order


def _base_name(settings: OptimSettings) -> str:
    return settings.name.lower().removeprefix("lookahead_")


def _stray_arguments(settings: OptimSettings) -> list[str]:
    takers = timm.optim.create_optimizer_v2, timm.optim.get_optimizer_class(_base_name(settings))
    known = {name for taker in takers for name in inspect.signature(taker).parameters}
    return [key for key in settings.arguments if key not in known]
