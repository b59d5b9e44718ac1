"""`diff_models`: run two models with the same weights, and report where and why they part."""

import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from vitmask.numerics.diff import outputs
from vitmask.numerics.diff.borrowing import borrowed, converted, laboratory
from vitmask.numerics.diff.gradients import gradient_difference, stock_gradients
from vitmask.numerics.diff.independence import (
    mixing_difference,
    randomness,
    source_of_chance,
    with_a_second_image,
)
from vitmask.numerics.diff.locating import first_wrong_output, right_activations
from vitmask.numerics.diff.matching import matchings
from vitmask.numerics.diff.pair import Pair, Passes
from vitmask.numerics.diff.parameters import not_loaded, parameter_differences
from vitmask.numerics.diff.preparation import arguments_for, fewer_images, require_comparable, widest_dtype
from vitmask.numerics.diff.report import Difference, DiffError, DiffReport, described, listed, place
from vitmask.numerics.diff.tensors import map_tensors, paired_outputs, tensors_in
from vitmask.numerics.diff.trace import Trace
from vitmask.numerics.diff.weights import share_weights, wake_weights
from vitmask.numerics.precision import HALF

_MANY_INITIALISATIONS = 4


def diff_models(stock: nn.Module, mine: nn.Module, images: Any, *, init: bool = True) -> DiffReport:
    """Find where a copy of a model departs from the original, and the likely cause. Neither model changes.

    Args:
        stock: The model that is taken to be right.
        mine: The copy. Its modules may have other names, and q, k and v may be split or fused.
        images: What both are called with: a tensor, a tuple of arguments, or a dict of keyword arguments.
            Two images are enough.
        init: Compare the distributions of the weights. Turn it off if only one model is trained.
    """
    require_comparable(stock, mine, images)
    notes = []
    if (fewer := fewer_images(images)) is not None:
        images = fewer
        notes.append(f"The first {len(tensors_in(images)[0])} images were used.")
    tensors = [*stock.parameters(), *mine.parameters(), *tensors_in(images)]
    device = tensors[0].device
    own_dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()} | {torch.float32}
    rounding = max(torch.finfo(dtype).eps for dtype in own_dtypes)
    with laboratory(device), warnings.catch_warnings(action="ignore"):
        dtype = widest_dtype(stock, mine, images, device, [d for d in HALF if d in own_dtypes])
        with borrowed(stock, device, dtype), borrowed(mine, device, dtype):
            inputs = map_tensors(lambda tensor: converted(tensor, device, dtype), images)
            comparison = Comparison(stock, mine, inputs, rounding)
            comparison.in_eval_mode()
            comparison.in_train_mode()
        matching, notes = comparison.pair.matching, comparison.notes + notes
        of_parameters = list(parameter_differences(stock, mine, matching, init=init))
        if unloaded := not_loaded(stock, mine, matching):
            notes.append(f"`mine` came with most of `stock`'s values, but with others in {listed(unloaded)}.")
    if sum(found.kind == "initialisation" for found in of_parameters) > _MANY_INITIALISATIONS:
        notes.append("If only one of the models is trained, pass init=False.")
    return DiffReport(
        (*comparison.in_order(), *of_parameters), str(matching), matching.partners(), tuple(notes)
    )


class Comparison:
    """Gives two borrowed models the same weights, and collects the differences in what they do."""

    def __init__(self, stock: nn.Module, mine: nn.Module, images: Any, rounding: float) -> None:
        self.found: list[Difference] = []
        self.notes: list[str] = []
        self.order: list[str] = []  # the modules of `mine`, as they return
        wake_weights(stock, seed=0)
        wake_weights(mine, seed=1)
        given = arguments_for(stock, images), arguments_for(mine, images)
        doubled = with_a_second_image(given[0]), with_a_second_image(given[1])
        if doubled[0] and doubled[1] and not Trace(stock, doubled[0], training=False).error:
            given = doubled[0], doubled[1]
            self.notes.append("A second image was added to the batch of one.")

        used = (
            Trace(model, inputs, False).interceptor.used
            for model, inputs in zip((stock, mine), given, strict=True)
        )
        pairs = [Pair(stock, mine, *given, matching) for matching in matchings(stock, mine, *used)]

        def fit(pair: Pair) -> tuple[bool, int]:
            share_weights(stock, mine, pair.matching, rounding)
            passes = pair.run(training=False)
            return passes.agree, 0 if passes.agree else len(right_activations(passes))

        self.pair = max(pairs, key=fit) if len(pairs) > 1 else pairs[0]
        share_weights(stock, mine, self.pair.matching, rounding)

    def in_eval_mode(self) -> None:
        pair = self.pair
        passes = pair.run(training=False)
        _require_a_result(passes.stock)
        self.order = [call.name for call in passes.mine.calls]
        self._note_arithmetic(passes)
        if passes.mine.error:
            self.found.append(outputs.raised(passes.mine, "In eval mode"))
            return
        chance = randomness(passes.mine, pair.inputs, passes.tolerance)
        if chance and randomness(passes.stock, pair.stock_inputs, passes.tolerance):
            self.notes.append(f"Both models are random in eval mode, `mine` in {place(chance.module or '')}.")
            chance = None
        mixed, both_mix = mixing_difference(passes)
        if both_mix:
            self.notes.append("In both models, the images of a batch influence each other in eval mode.")
        self._compare(passes, "In eval mode", with_dropouts=chance is None)
        self.found += filter(None, (mixed, chance))
        is_told = any(found.cause.startswith("eps") for found in self.found)
        self.found += outputs.setting_differences(passes, ["momentum"] if is_told else ["eps", "momentum"])

    def in_train_mode(self) -> None:
        pair = self.pair
        passes = outputs.run_with_everything_kept(pair, training=True)
        if passes.stock.error:
            self.notes.append(f"Train mode was not compared: `stock` raises {described(passes.stock.error)}")
        elif passes.mine.error:
            self._add(outputs.raised(passes.mine, "In train mode"))
        elif passes.agree or not (source := self._chance_in_both(passes)):
            self._compare(passes, "In train mode", with_dropouts=True)
        else:
            self.notes.append(
                f"Train mode was not compared: both models are random there, and {source} draws in "
                "a way that cannot be held still. Set its rate to 0 in both."
            )

    def in_order(self) -> list[Difference]:
        """Earliest module first. A wrong output goes before an eps that did not cause it."""
        position = {name: index for index, name in reversed(list(enumerate(self.order)))}
        return sorted(
            self.found, key=lambda d: (d.kind == "setting", position.get(d.module or "", len(self.order)))
        )

    def _compare(self, passes: Passes, when: str, with_dropouts: bool) -> None:
        if not passes.agree:
            culprit = first_wrong_output(passes)
            if self._found_in_eval_too("output", culprit.call.name):
                self._add(outputs.dropout_difference(passes, when))
            else:
                self._add(outputs.output_difference(passes, culprit, when))
            return
        self._add(outputs.dropout_difference(passes, when) if with_dropouts else None)
        try:
            theirs = stock_gradients(passes)
        except Exception as error:
            self.notes.append(f"{when}, gradients were not compared: `stock` raises {described(error)}")
        else:
            self._add(gradient_difference(passes, theirs, when))

    def _add(self, new: Difference | None) -> None:
        if new and not self._found_in_eval_too(new.kind, new.module):
            self.found.append(new)

    def _found_in_eval_too(self, kind: str, module: str | None) -> bool:
        """If so, that finding now names both modes."""
        for index, old in enumerate(self.found):
            if (old.kind, old.module) == (kind, module):
                self.found[index] = replace(old, finding=old.finding.replace("In eval", "In eval and train"))
                return True
        return False

    def _chance_in_both(self, passes: Passes) -> str | None:
        """A source of chance that is not held still, unless the other model has no chance in it at all."""
        theirs = source_of_chance(passes.stock, self.pair.stock_inputs, passes.tolerance)
        ours = source_of_chance(passes.mine, self.pair.inputs, passes.tolerance)
        if ours and (theirs or passes.stock.draws):
            return place(ours.name)
        return f"`stock`'s {theirs.name or 'forward'}" if theirs and passes.mine.draws else None

    def _note_arithmetic(self, passes: Passes) -> None:
        dtypes = passes.stock.interceptor.dtypes | passes.mine.interceptor.dtypes
        floats = [dtype for dtype in dtypes if dtype.is_floating_point] or [torch.float64]
        coarsest = max(floats, key=lambda dtype: torch.finfo(dtype).eps)
        self.notes.append(
            f"Both ran with the same weights in {_name(coarsest)}, where a relative error up to "
            f"{passes.tolerance:g} counts as rounding. Constant and tiny weights were replaced."
        )
        for dtype in (passes.mine.interceptor.casts_skipped - passes.stock.interceptor.casts_skipped) & set(
            HALF
        ):
            self.notes.append(
                f"Only `mine` casts to {_name(dtype)}. What that rounding costs was not measured."
            )


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _require_a_result(stock: Trace) -> None:
    if stock.error:
        raise DiffError(
            f"With no weight left at zero, `stock` raises {described(stock.error)}"
        ) from stock.error
    results = [tensor for tensor, _ in paired_outputs(stock.result, stock.result)]
    if not results:
        raise DiffError(f"`stock` returns a {type(stock.result).__name__} with no tensor in it to compare.")
    if not any(result.isfinite().any() for result in results):
        raise DiffError(
            "`stock` returns only NaN or infinity, so nothing can be compared. Check the input for NaN."
        )
