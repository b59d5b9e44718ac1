"""An optimiser's parameter groups while callbacks thaw layers and set rates, and across a resume."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from vitmask.settings import OptimSettings
from vitmask.training.optimizer import timm_optimizer, with_rules

Switches = dict[tuple[str, str], bool]  # by the name of a module or a parameter, and that of its attribute

_SWITCHES = ("requires_grad", "track_running_stats", "training")  # with which callbacks freeze and thaw


class ParameterGroups:
    """Keeps every trainable parameter in the optimiser, and every group at its share of the scheduled rate.

    Attributes:
        build: Makes an optimiser for the parameters that train at that moment.
        peak: The schedule's highest rate.
        rate: The scheduled rate that the groups were last set to.
    """

    def __init__(self, model: nn.Module, build: Callable[[], Optimizer], rate: float) -> None:
        self.model, self.build, self.optimizer = model, build, build()
        self.peak = rate
        self.rate: float | None = None
        self._waiting = set(model.parameters()) - set(self._held())
        self.set_rate(rate)

    def set_rate(self, rate: float) -> None:
        """A group whose rate a callback has set keeps its ratio to the schedule from then on.

        A rate that was raised during the warm-up is the group's peak, or the warm-up would multiply it.
        """
        if rate == self.rate:
            return
        for group in self.optimizer.param_groups:
            if self.rate and group["lr"] != (scheduled := self.rate * group.get("lr_scale", 1.0)):
                is_peak = rate > self.rate and group["lr"] > scheduled
                group["lr_scale"] = group["lr"] / (self.peak if is_peak else self.rate)
            group["lr"] = rate * group.get("lr_scale", 1.0)
        self.rate = rate

    def take_in_thawed(self) -> None:
        """Give newly trainable parameters their weight and layer decay, under what a callback has chosen."""
        thawed = {parameter for parameter in self._waiting if parameter.requires_grad}
        if not thawed:
            return
        self._waiting -= thawed
        optimizer, usual = self.optimizer, self.build().param_groups
        in_no_group = {"params": list(thawed - set(self._held())), "lr": self.rate or 0.0}
        for given in [*optimizer.param_groups, in_no_group]:
            moved = thawed.intersection(given["params"])
            given["params"] = [parameter for parameter in given["params"] if parameter not in moved]
            chosen = {key: value for key, value in given.items() if value != optimizer.defaults.get(key)}
            for group in usual:
                if members := [parameter for parameter in group["params"] if parameter in moved]:
                    rate = given["lr"] * group.get("lr_scale", 1.0)
                    optimizer.add_param_group(group | chosen | {"params": members, "lr": rate})
        optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]

    def state_dict(self) -> dict[str, Any]:
        """What the optimiser's own state lacks. Call it first, since it may regroup."""
        self.take_in_thawed()
        names = {parameter: name for name, parameter in self._by_name().items()}
        groups = self.optimizer.param_groups
        return {"names": [[names[each] for each in group["params"]] for group in groups], "rate": self.rate}

    def load_state_dict(self, state: dict[str, Any], saved: dict[str, Any]) -> None:
        """Form the groups as they were, and load `saved`, the optimiser's state. New parameters join them."""
        by_name, before, groups = self._by_name(), list(self.optimizer.param_groups), []
        parameters: dict[int, Tensor] = {}
        for names, group in zip(state["names"], saved["param_groups"], strict=True):
            kept = {
                n: by_name[name] for n, name in zip(group["params"], names, strict=True) if name in by_name
            }
            groups.append(group | {"params": list(kept)})
            parameters |= kept
        self.optimizer.param_groups[:] = [{"params": [parameters[n] for n in g["params"]]} for g in groups]
        moments = {number: each for number, each in saved["state"].items() if number in parameters}
        self.optimizer.load_state_dict(saved | {"state": moments, "param_groups": groups})
        self.rate, self._waiting = state["rate"], set(self.model.parameters()) - set(self._held())
        placed = {*self.model.parameters(), *self._held()}
        for group in before:
            if of_a_new_callback := [each for each in group["params"] if each not in placed]:
                self.optimizer.add_param_group(group | {"params": of_a_new_callback})

    def _held(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def _by_name(self) -> dict[str, Tensor]:
        """The model's parameters, and by their number those that a callback has brought along."""
        own = set(self.model.parameters())
        others = [parameter for parameter in self._held() if parameter not in own]
        return dict(self.model.named_parameters()) | {f"#{n}": other for n, other in enumerate(others)}


def groups_of_format_1(
    model: nn.Module, settings: OptimSettings, saved: dict[str, Any], stored: Iterable[str]
) -> dict[str, Any] | None:
    """The state of ParameterGroups for a checkpoint that lacks it, whose groups timm formed on its own."""
    stored, sizes = set(stored), [len(group["params"]) for group in saved["param_groups"]]
    name_of = {parameter: name for name, parameter in model.named_parameters() if name in stored}
    for spared in ((), saved["param_groups"][0].get("undecayed", ())):
        groups = timm_optimizer(with_rules(model, spared), settings).param_groups
        names = [[name_of[each] for each in group["params"] if each in name_of] for group in groups]
        if list(map(len, names)) == sizes:
            return {"names": names, "rate": None}
    return None


def read_switches(model: nn.Module) -> Switches:
    parts = [*model.named_modules(), *model.named_parameters()]
    return {
        (name, key): getattr(part, key) for name, part in parts for key in _SWITCHES if hasattr(part, key)
    }


def set_switches(model: nn.Module, switches: Switches) -> None:
    parts = dict([*model.named_modules(), *model.named_parameters()])
    for (name, key), value in switches.items():
        if name in parts:
            setattr(parts[name], key, value)
