"""`diff_models`: run two models with the same weights, and report where and why they part."""

import inspect
import warnings
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import nn

from vitmask.attention._compat import map_tensors, tensors_in
from vitmask.errors import VitmaskError
from vitmask.numerics.diff import causes, independence
from vitmask.numerics.diff.locating import TracePair
from vitmask.numerics.diff.matching import Matching, matchings
from vitmask.numerics.diff.parameters import not_loaded, parameter_differences
from vitmask.numerics.diff.report import Difference, DiffReport, described, listed, place
from vitmask.numerics.diff.scratch import converted, copy_weights, perturb_weights, scratch_tensors
from vitmask.numerics.diff.trace import Inputs, Trace, paired_outputs, tracing, unwrapped
from vitmask.numerics.precision import HALF, dtype_name, has_float64

_MANY_INITIALISATIONS = 4
_ENOUGH_VALUES = 2 * 3 * 224 * 224  # the activations of many more, in float64, would fill the memory


class DiffError(VitmaskError, ValueError):
    """Models or inputs that cannot be compared."""


def diff_models(stock: nn.Module, mine: nn.Module, images: Any, *, init: bool = True) -> DiffReport:
    """Find where a copy of a model departs from the original, and the likely cause. Neither model changes.

    Args:
        stock: The model that is taken to be right.
        mine: The copy. Its modules may have other names, and q, k and v may be split or fused.
        images: What both are called with: a tensor, a tuple of arguments, or a dict of keyword arguments.
            Two images are enough.
        init: Compare the distributions of the weights. Turn it off if only one model is trained.
    """
    images = dict(images) if isinstance(images, Mapping) else images
    _require_comparable(stock, mine, images)
    first, notes = tensors_in(images)[0], []
    if first.ndim == 4 and len(first) > (keep := max(2, _ENOUGH_VALUES * len(first) // first.numel())):
        images = map_tensors(lambda x: x[:keep] if x.shape[:1] == first.shape[:1] else x, images)
        notes.append(f"The first {keep} images were used.")
    tensors = [*stock.parameters(), *mine.parameters(), *tensors_in(images)]
    device, dtypes = tensors[0].device, {torch.float32, *(t.dtype for t in tensors if t.is_floating_point())}
    with tracing(device), warnings.catch_warnings(action="ignore"):
        dtype = _widest_dtype(stock, mine, images, device, [half for half in HALF if half in dtypes])
        with scratch_tensors(stock, device, dtype), scratch_tensors(mine, device, dtype):
            inputs = map_tensors(lambda tensor: converted(tensor, device, dtype), images)
            comparison = _Comparison(stock, mine, inputs, max(torch.finfo(own).eps for own in dtypes))
            comparison.in_eval_mode()
            comparison.in_train_mode()
        matching, notes = comparison.matching, comparison.notes + notes
        of_parameters = list(parameter_differences(stock, mine, matching, init=init))
        if unloaded := not_loaded(stock, mine, matching):
            notes.append(f"`mine` came with most of `stock`'s values, but with others in {listed(unloaded)}.")
    if sum(found.kind == "initialisation" for found in of_parameters) > _MANY_INITIALISATIONS:
        notes.append("If only one of the models is trained, pass init=False.")
    differences = (*comparison.differences(), *of_parameters)
    return DiffReport(differences, str(matching), matching.partners(), tuple(notes))


class _Comparison:
    """Two models on scratch tensors that are given the same weights, and the differences in what they do."""

    def __init__(self, stock: nn.Module, mine: nn.Module, images: Any, rounding: float) -> None:
        self.stock, self.mine = stock, mine
        self.notes: list[str] = []
        # By kind and module: each difference, and the modes that show it.
        self._found: dict[tuple[str, str | None], tuple[Difference, list[str]]] = {}
        self._settings: list[Difference] = []
        self._order: list[str | None] = []  # the modules of `mine`, as they return
        perturb_weights(stock, seed=0)
        perturb_weights(mine, seed=1)
        self._inputs = _arguments_for(stock, images), _arguments_for(mine, images)
        theirs, ours = map(independence.with_a_second_image, self._inputs)
        if theirs and ours and not Trace(stock, theirs).error:
            self._inputs = theirs, ours
            self.notes.append("A second image was added to the batch of one.")

        def fit(matching: Matching) -> tuple[bool, int]:
            copy_weights(stock, mine, matching, rounding)
            pair = self._traces(matching, training=False)
            return pair.agree, 0 if pair.agree else len(pair.right_activations())

        used = Trace(stock, self._inputs[0]).torch_calls.used, Trace(mine, self._inputs[1]).torch_calls.used
        plausible = matchings(stock, mine, *used)
        self.matching = max(plausible, key=fit) if len(plausible) > 1 else plausible[0]
        copy_weights(stock, mine, self.matching, rounding)

    def in_eval_mode(self) -> None:
        pair = self._traces(self.matching, training=False)
        _require_a_result(pair.stock)
        self._order = [call.name for call in pair.mine.calls]
        self._note_arithmetic(pair)
        if pair.mine.error:
            self._add(causes.error_difference(pair.mine), "eval")
            return
        chance = independence.randomness(pair.mine, pair.tolerance)
        if chance and independence.randomness(pair.stock, pair.tolerance):
            self.notes.append(f"Both models are random in eval mode, `mine` in {place(chance.module or '')}.")
            chance = None
        mixed, both_mix = independence.mixing_difference(pair)
        if both_mix:
            self.notes.append("In both models, the images of a batch influence each other in eval mode.")
        self._compare(pair, "eval", with_dropouts=chance is None)
        self._add(mixed, "eval")
        self._add(chance, "eval")
        blamed = {module for kind, module in self._found if kind == "output"}
        self._settings = list(causes.setting_differences(pair, blamed))

    def in_train_mode(self) -> None:
        pair = _with_everything_kept(self._traces(self.matching, training=True))
        if pair.stock.error:
            self.notes.append(f"Train mode was not compared: `stock` raises {described(pair.stock.error)}")
        elif pair.mine.error:
            self._add(causes.error_difference(pair.mine), "train")
        elif pair.agree or not (source := _chance_in_both(pair)):
            self._compare(pair, "train", with_dropouts=True)
        else:
            self.notes.append(
                f"Train mode was not compared: both models are random there, and {source} draws in "
                "a way that cannot be held still. Set its rate to 0 in both."
            )

    def differences(self) -> list[Difference]:
        """The differences, earliest module first. A wrong output goes before an eps that did not cause it."""
        found = [
            replace(difference, finding=f"In {' and '.join(modes)} mode, {difference.finding}")
            for difference, modes in self._found.values()
        ]
        found.sort(key=lambda difference: [*self._order, difference.module].index(difference.module))
        return found + self._settings

    def _traces(self, matching: Matching, training: bool) -> TracePair:
        stock = Trace(self.stock, self._inputs[0], training)
        return TracePair(stock, Trace(self.mine, self._inputs[1], training), matching)

    def _compare(self, pair: TracePair, mode: str, with_dropouts: bool) -> None:
        if not pair.agree:
            culprit = pair.first_wrong_output()
            if known := self._found.get(("output", culprit.call.name)):
                self._add(known[0], mode)
                self._add(causes.dropout_difference(pair), mode)
            else:
                self._add(causes.output_difference(pair, culprit), mode)
            return
        self._add(causes.dropout_difference(pair) if with_dropouts else None, mode)
        try:
            theirs = causes.stock_gradients(pair)
        except Exception as error:
            self.notes.append(
                f"In {mode} mode, gradients were not compared: `stock` raises {described(error)}"
            )
        else:
            self._add(causes.gradient_difference(pair, theirs), mode)

    def _add(self, new: Difference | None, mode: str) -> None:
        if new:
            self._found.setdefault((new.kind, new.module), (new, []))[1].append(mode)

    def _note_arithmetic(self, pair: TracePair) -> None:
        floats = [dtype for dtype in pair.dtypes if dtype.is_floating_point] or [torch.float64]
        coarsest = dtype_name(max(floats, key=lambda dtype: torch.finfo(dtype).eps))
        self.notes.append(
            f"Both ran with the same weights in {coarsest}, where a relative error up to "
            f"{pair.tolerance:g} counts as rounding. Constant and tiny weights were replaced."
        )
        for dtype in (pair.mine.torch_calls.casts_skipped - pair.stock.torch_calls.casts_skipped) & set(HALF):
            name = dtype_name(dtype)
            self.notes.append(f"Only `mine` casts to {name}. What that rounding costs was not measured.")


def _with_everything_kept(pair: TracePair) -> TracePair:
    """The pair, or one that agrees because `rand` gives one model's dropout another number.

    A dropout by hand may keep what `rand` puts above its rate, or below. Under 0.5, either is kept at 0.5.
    """
    if pair.agree or all(rate is not None and rate < 0.5 for rate, _ in pair.stock.draws + pair.mine.draws):
        return pair
    for uniform in (0.001, 0.999):
        for side in ("mine", "stock"):
            if (other := replace(pair, **{side: getattr(pair, side).again(uniform=uniform)})).agree:
                return other
    return pair


def _chance_in_both(pair: TracePair) -> str | None:
    """A source of chance that is not held still, unless the other model has no chance in it at all."""
    theirs, ours = (independence.source_of_chance(trace, pair.tolerance) for trace in (pair.stock, pair.mine))
    if ours and (theirs or pair.stock.draws):
        return place(ours.name)
    return f"`stock`'s {theirs.name or 'forward'}" if theirs and pair.mine.draws else None


def _arguments_for(model: nn.Module, images: Any) -> Inputs:
    """A tuple or a dict unpacked, unless the model can only take it whole."""
    if not isinstance(images, dict | tuple | list):
        return Inputs((images,), {})
    inputs = Inputs((), images) if isinstance(images, dict) else Inputs(tuple(images), {})
    try:
        inspect.signature(unwrapped(model).forward).bind(*inputs.args, **inputs.kwargs)
    except TypeError:
        is_renamed = len(inputs.kwargs) == 1  # pixel_values in one model, and x in the other
        return Inputs(tuple(inputs.kwargs.values()) if is_renamed else (images,), {})
    return inputs


def _widest_dtype(
    stock: nn.Module, mine: nn.Module, images: Any, device: torch.device, halves: list[torch.dtype]
) -> torch.dtype:
    """The widest dtype in which both models run. If `mine` runs in none, the narrowest that `stock` takes."""
    usable, error = [], None

    def error_in(model: nn.Module, dtype: torch.dtype) -> Exception | None:
        with scratch_tensors(model, device, dtype):
            inputs = map_tensors(lambda tensor: converted(tensor, device, dtype), images)
            return Trace(model, _arguments_for(model, inputs)).error

    for dtype in [torch.float64] * has_float64(device) + [torch.float32, *halves]:
        if not (error := error_in(stock, dtype)):
            if not error_in(mine, dtype):
                return dtype
            usable.append(dtype)
    if error and not usable:
        raise DiffError(
            f"`stock` does not run on this input. It raises {described(error)}\n"
            "Pass a tensor, a tuple of its arguments, or a dict of its keyword arguments."
        ) from error
    return usable[-1]


def _require_comparable(stock: Any, mine: Any, images: Any) -> None:
    for name, model in (("stock", stock), ("mine", mine)):
        if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
            raise DiffError(
                f"`{name}` is a {type(model).__name__}, and must be an nn.Module that is not TorchScript. To "
                "check an attention function by itself, use check_attention."
            )
        for key, tensor in chain(model.named_parameters(), model.named_buffers()):
            if nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise DiffError(
                    f"{key} of `{name}` has no values yet. Run a lazy model once, or load its weights."
                )
    if not tensors_in(images):
        raise DiffError(f"The input is a {type(images).__name__} with no tensor in it. Pass a batch.")
    if not tensors_in(images)[0].numel():
        raise DiffError("The input is empty. Pass a batch of two images or more.")


def _require_a_result(stock: Trace) -> None:
    if error := stock.error:
        raise DiffError(f"With no weight left at zero, `stock` raises {described(error)}") from error
    results = [tensor for tensor, _ in paired_outputs(stock.result, stock.result)]
    if not results:
        raise DiffError(f"`stock` returns a {type(stock.result).__name__} with no tensor in it to compare.")
    if not any(result.isfinite().any() for result in results):
        raise DiffError("`stock` returns only NaN or infinity, so nothing can be compared. Check the input.")
