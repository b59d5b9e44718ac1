"""What an image's result must not depend on in eval mode: chance, and the other images of its batch."""

import torch
from torch import Tensor

from vitmask.numerics.diff.locating import first_to_change
from vitmask.numerics.diff.pair import Passes
from vitmask.numerics.diff.report import Difference, place
from vitmask.numerics.diff.tensors import error, map_tensors, paired_outputs, rms, tensors_in
from vitmask.numerics.diff.trace import Inputs, ModuleCall, Trace


def source_of_chance(trace: Trace, inputs: Inputs, tolerance: float) -> ModuleCall | None:
    """The first module whose output changes with the seed, even with dropout held as it was in `trace`."""
    again = Trace(trace.model, inputs, trace.training, uniform=trace.interceptor.uniform, seed=1)
    return _where_they_part(trace, again, tolerance)


def randomness(trace: Trace, inputs: Inputs, tolerance: float) -> Difference | None:
    """For a pass in eval mode."""
    cause, culprit = "", source_of_chance(trace, inputs, tolerance)
    if dropping := next((call for call in trace.calls if any(draw.rate for draw in call.draws)), None):
        rate = next(draw.rate for draw in dropping.draws if draw.rate)
        culprit = dropping
        cause = (
            f"Dropout at rate {rate:g} is left on in eval. F.dropout needs training=self.training, and SDPA "
            "needs dropout_p=0 in eval mode."
        )
    elif trace.draws and not culprit:  # `rand` may decide nothing, as at a rate of 0
        low, high = (Trace(trace.model, inputs, False, uniform=uniform) for uniform in (1e-6, 1 - 1e-6))
        culprit = _where_they_part(low, high, tolerance)
        cause = "A dropout by hand does not look at self.training."
    if culprit is None:
        return None
    finding = f"In eval mode, {place(culprit.name)} is random: the same input gives another output each time."
    return Difference("randomness", finding, cause, culprit.name)


def _where_they_part(before: Trace, after: Trace, tolerance: float) -> ModuleCall | None:
    if all(error(a, b) <= tolerance for a, b in paired_outputs(before.result, after.result)):
        return None
    return first_to_change(before, after, lambda a, b: error(a.value, b.value) > tolerance) or before.root


def mixing(trace: Trace, inputs: Inputs, axis: int, tolerance: float, look_inside: bool) -> ModuleCall | None:
    """The first module in which a change to the first image reaches more than its share of the values.

    The result alone may not show it. If tokens attend across the batch, class tokens see only each other.
    """
    images = tensors_in(inputs)[0]
    batch = images.shape[axis]

    def disturbed(tensor: Tensor) -> Tensor:
        if tensor is not images:
            return tensor
        first = (tensor := tensor.clone()).select(axis, 0)
        first.copy_(_another_image(first))
        return tensor

    def has_spread(before: Tensor, after: Tensor) -> bool:
        if before.shape != after.shape or batch not in before.shape or not before.is_floating_point():
            return False
        changed = (before - after).abs() > tolerance * rms(before)
        return changed.sum().item() * batch > before.numel()

    after = Trace(trace.model, map_tensors(disturbed, inputs), False, uniform=trace.interceptor.uniform)
    culprit = first_to_change(trace, after, lambda a, b: has_spread(a.value, b.value))
    if any(has_spread(*outputs) for outputs in paired_outputs(trace.result, after.result)):
        return culprit or trace.root
    return culprit if look_inside else None


def mixing_difference(passes: Passes) -> tuple[Difference | None, bool]:
    """For passes in eval mode. Also whether `stock` mixes its images too, which makes it no difference."""
    pair, options = passes.pair, (passes.tolerance, not passes.agree)
    images = tensors_in(pair.inputs)[0]
    # Tokens may come as (tokens, batch, width). The batch axis is the one that `stock` keeps apart.
    axes = [axis for axis in range(2 if images.ndim == 3 else min(images.ndim, 1)) if images.shape[axis] > 1]
    axis = next((axis for axis in axes if not mixing(passes.stock, pair.stock_inputs, axis, *options)), None)
    if axis is None or not (culprit := mixing(passes.mine, pair.inputs, axis, *options)):
        return None, bool(axes) and axis is None and images.ndim == 4
    finding = (
        f"In eval mode, the images of a batch influence each other in {place(culprit.name)}: when one "
        "changes, so does what it computes for the others."
    )
    cause = "An attention, softmax, norm or reshape runs across the batch axis. Check batch_first."
    return Difference("mixing", finding, cause, culprit.name), False


def with_a_second_image(inputs: Inputs) -> Inputs | None:
    """For a batch of one, in which images cannot mix, a batch of two."""
    images = tensors_in(inputs)[0]
    if images.ndim < 2 or len(images) > 1:
        return None

    def doubled(tensor: Tensor) -> Tensor:
        if tensor.shape[:1] != (1,):
            return tensor
        return torch.cat([tensor, _another_image(tensor, seed=1) if tensor is images else tensor])

    return map_tensors(doubled, inputs)


def _another_image(image: Tensor, seed: int = 0) -> Tensor:
    if not image.is_floating_point():
        return image.flatten().flip(0).view_as(image)
    noise = torch.randn(image.shape, generator=torch.Generator().manual_seed(seed + 7919))
    return image + noise.to(image) * (rms(image) or 1)
