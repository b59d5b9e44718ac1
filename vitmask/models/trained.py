"""`load_model`: a trained network, with its attention, from a run, a checkpoint or an export."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from vitmask.attention import Backend, set_progress
from vitmask.attention.registry import Attention, load_attention
from vitmask.attention.sites import is_in_backend
from vitmask.backend_names import MODIFIERS
from vitmask.errors import WeightsError
from vitmask.models.build import build_model
from vitmask.models.loading import load_weights, torchvision_builder
from vitmask.models.weights import Weights, read_weights, unwrapped
from vitmask.runs.directory import RunDirectory
from vitmask.settings import ModelSettings, backend_title
from vitmask.settings.attention import members_of, own_code
from vitmask.settings.keys import targets_in
from vitmask.targets import is_address, short_name

Backends = Backend | Sequence[Backend] | None
Builder = Callable[..., nn.Module]

_NOT_OPTIONS = ("name", "fn", "label", "reference", "kernel")  # the last is a pin for another machine
_GIVEN = "given.attention"  # the address of a backend that the caller has passed


def load_model(
    path: str | os.PathLike[str],
    *,
    attention: Backends = None,
    ema: bool = False,
    model: Builder | nn.Module | None = None,
) -> nn.Module:
    """The trained network, on the CPU and in eval mode. It maps normalised (B, 3, H, W) images to logits.

    It has the attention that it was trained with, and `context.progress` is where training left it. Code that
    the files name is never run, so code of your own is passed in.

    Args:
        path: A run directory, a checkpoint, or a folder from `vitmask export`.
        attention: Your own class or function, if the run had one. It gets the run's options. In a stack it
            takes the place of your member, and a list those of several. If the run had only built-in
            attention, it replaces that.
        ema: Load the averaged weights.
        model: The function or class that `model._target_` named, unless that is one of torchvision's. It gets
            the run's arguments. Or else the model itself, built as in the run.
    """
    return restore(read_trained(path, ema=ema), attention, model)


def read_trained(path: str | os.PathLike[str], *, ema: bool = False) -> Weights:
    """Weights that say which model they are for, and that have a classifier."""
    if not (source := Path(path).expanduser()).exists():
        raise WeightsError(f"There is no {source}. Give a run directory, a checkpoint or an export.")
    weights = read_weights(str(source), use_ema=ema)
    if not weights.design or not weights.outputs:
        raise WeightsError(
            f"{source} does not hold a whole classifier with its architecture. Give a run directory, a "
            "checkpoint or an export, or start a run from it with model.weights."
        )
    run = RunDirectory.holding(source)
    if weights.attention is None and run.record_file.exists():  # the first release kept it only there
        return replace(weights, attention=run.read()["config"]["attention"])
    return weights


def restore(
    weights: Weights, attention: Backends = None, model: Builder | nn.Module | None = None
) -> nn.Module:
    """The network that the weights describe, as `load_model` gives it."""
    chosen = _attention(weights, attention)
    with torch.random.fork_rng([]):
        network = _network(weights, model)
        chosen.put_into(network)
    needed = [key for key in unwrapped(network.state_dict()) if is_in_backend(key)]
    if untrained := [key for key in needed if key not in weights.state]:
        raise WeightsError(
            f"{weights.source} has no {untrained[0]}, so this attention would be untrained. Pass the one "
            f"that it was trained with, {backend_title(weights.attention or {})}."
        )
    load_weights(network, weights)
    if weights.progress:
        set_progress(network, *weights.progress)
    return network.eval()


def arguments_needed(weights: Weights) -> dict[str, str]:
    """What `load_model` must be given for these weights: each argument, with how one would write it."""
    section, needed = weights.attention or {}, {}
    modifiers = ", ".join(
        f"{key}={short_name(code)}" for key, code in own_code(section).items() if key != "fn"
    )
    if own := [
        f"functools.partial(vitmask.attention.flex, {modifiers})" if member == "flex" else short_name(member)
        for member in members_of(section)
        if _is_own(member, section)
    ]:
        needed["attention"] = own[0] if len(own) == 1 else f"[{', '.join(own)}]"
    if (targets := targets_in(weights.design)).keys() - {"_target_"}:
        needed["model"] = (
            f"{short_name(targets.get('_target_', 'build'))}(num_classes={weights.outputs}, ...)"
        )
    elif targets and not torchvision_builder(targets["_target_"]):
        needed["model"] = short_name(targets["_target_"])
    return needed


def load_model_call(path: object, weights: Weights) -> str:
    """The call of `load_model` that loads these weights from `path`."""
    arguments = "".join(f", {name}={value}" for name, value in arguments_needed(weights).items())
    return f"vitmask.load_model({str(path)!r}{arguments})"


def _is_own(member: str, section: dict[str, Any]) -> bool:
    return is_address(member) or (member == "flex" and bool(own_code(section).keys() - {"fn"}))


def _attention(weights: Weights, given: Backends) -> Attention:
    section = weights.attention or {"name": "stock"}
    own = [] if given is None else list(given) if isinstance(given, Sequence) else [given]
    if not all(map(callable, own)):
        raise WeightsError(f"attention={given!r} is not valid. Pass the class or the function itself.")
    options = {key: value for key, value in section.items() if key not in _NOT_OPTIONS and value is not None}
    members = [_GIVEN if _is_own(member, section) else member for member in members_of(section)]
    if own and _GIVEN not in members:
        members, options = [_GIVEN] * len(own), {"sites": options.get("sites")}
    if members.count(_GIVEN) != len(own):
        raise _code_is_needed(weights, ", ".join(own_code(section).values()))
    if not own:
        return load_attention("+".join(members), None, options)
    for key in own_code(section).keys() & MODIFIERS:
        options.pop(key, None)
    return load_attention("custom", "+".join(members), options, own=own)


def _network(weights: Weights, given: Builder | nn.Module | None) -> nn.Module:
    if isinstance(given, nn.Module):
        return given
    settings, targets = ModelSettings.parse(weights.design), targets_in(weights.design)
    builder = given or torchvision_builder(settings.target)
    if targets.keys() - {"_target_"} or (settings.target and builder is None):
        raise _code_is_needed(weights, ", ".join(map(str, targets.values())))
    if given is not None and not settings.target:
        raise WeightsError(f"{weights.source} is a {settings.name}, which needs no `model`. Leave it out.")
    assert weights.outputs is not None
    return build_model(settings, weights.outputs, native=weights.is_native, builder=builder)


def _code_is_needed(weights: Weights, addresses: str) -> WeightsError:
    return WeightsError(
        f"{weights.source} was trained with code of your own, {addresses}, and load_model never runs code "
        f"that a file names. Import it, and call {load_model_call(weights.source, weights)}"
    )
