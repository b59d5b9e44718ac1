"""`Pair`: two borrowed models with the same weights, and which of their modules correspond."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from vitmask.numerics.diff.matching import Matching
from vitmask.numerics.diff.tensors import error, paired_outputs
from vitmask.numerics.diff.trace import Event, Inputs, ModuleCall, Trace

# The relative error that counts as rounding. In float64 it allows for constants that are kept in float32.
_TOLERANCE = {torch.float64: 1e-6, torch.float32: 5e-5, torch.float16: 1e-2, torch.bfloat16: 6e-2}


@dataclass
class Pair:
    """Both models, their arguments, and the matching of their parameters."""

    stock: nn.Module
    mine: nn.Module
    stock_inputs: Inputs
    inputs: Inputs
    matching: Matching

    def run(self, training: bool, **options: Any) -> "Passes":
        stock = Trace(self.stock, self.stock_inputs, training, **options)
        return Passes(self, stock, Trace(self.mine, self.inputs, training, **options))

    def stock_parameters_in(self, module: nn.Module) -> frozenset[str]:
        """The names of the matched parameters of `stock` that a module of `stock` holds."""
        return frozenset(self._stock_names[id(p)] for p in module.parameters() if id(p) in self._stock_names)

    def partners_of(self, module: nn.Module) -> frozenset[str]:
        """The names of the parameters of `stock` that a module of `mine` was given."""
        return frozenset(name for p in module.parameters() for name in self._partners.get(id(p), ()))

    @cached_property
    def _stock_names(self) -> dict[int, str]:
        return {
            id(self.stock.get_parameter(link.stock.name)): link.stock.name for link in self.matching.links
        }

    @cached_property
    def _partners(self) -> dict[int, tuple[str, ...]]:
        return {
            id(self.mine.get_parameter(name)): theirs for name, theirs in self.matching.partners().items()
        }


@dataclass
class Passes:
    """One pass through each model of a pair."""

    pair: Pair
    stock: Trace
    mine: Trace

    @cached_property
    def outputs(self) -> list[tuple[Tensor, Tensor]]:
        return paired_outputs(self.stock.result, self.mine.result)

    @cached_property
    def error(self) -> float:
        return max((error(ours, theirs) for theirs, ours in self.outputs), default=torch.inf)

    @property
    def tolerance(self) -> float:
        dtypes = self.stock.interceptor.dtypes | self.mine.interceptor.dtypes
        return max(_TOLERANCE.get(dtype, 0) for dtype in (torch.float64, *dtypes))

    @property
    def agree(self) -> bool:
        return self.error <= self.tolerance

    def counterpart(self, call: ModuleCall) -> ModuleCall | None:
        """The smallest call in `stock` that holds the same weights. Without any, one of the same name."""
        if not (wanted := self.pair.partners_of(call.module)):
            return next((other for other in self.stock.calls if other.name == call.name), None)
        holders = [other for other, held in self._stock_holdings.items() if wanted <= held]
        smallest = min((len(self._stock_holdings[other]) for other in holders), default=0)
        holders = [other for other in holders if len(self._stock_holdings[other]) == smallest]
        alike = [other for other in holders if type(other.module).__name__ == type(call.module).__name__]
        return next(iter(alike or holders), None)

    def twin(self, call: ModuleCall) -> ModuleCall | None:
        """The counterpart, if it holds no other weights."""
        other = self.counterpart(call)
        return other if other and self._stock_holdings[other] == self.pair.partners_of(call.module) else None

    def same_boundary(self, event: Event) -> list[Event]:
        """Where modules of `stock` with just the same weights are entered, or return."""
        wanted = self.pair.partners_of(event.call.module)
        alike = (call for call, held in self._stock_holdings.items() if wanted and held == wanted)
        return [Event(call, event.is_return) for call in alike]

    def is_comparable(self, call: ModuleCall) -> bool:
        """Whether `stock` has a module boundary where this call of `mine` has its own.

        It has if the call does the work of whole modules of `stock`. A third of a fused projection does not.
        """
        if not (wanted := self.pair.partners_of(call.module)):
            return call.parent is None or self.counterpart(call) is not None
        inside = {id(weight) for weight in call.module.parameters()}
        is_whole = all(
            id(self.pair.mine.get_parameter(own.name)) in inside
            for other, own in self.pair.matching.links
            if other.name in wanted
        )
        covered = {name for held in self._stock_holdings.values() if held <= wanted for name in held}
        return is_whole and covered == wanted

    @cached_property
    def _stock_holdings(self) -> dict[ModuleCall, frozenset[str]]:
        return {call: self.pair.stock_parameters_in(call.module) for call in self.stock.calls}
