"""What an image's result must not depend on in eval mode: chance, and the other images of its batch."""

import torch
from torch import Tensor

from vitmask.attention._compat import map_tensors, tensors_in
from vitmask.numerics.diff.locating import TracePair, first_to_change
from vitmask.numerics.diff.report import Difference, place
from vitmask.numerics.diff.trace import Inputs, ModuleCall, Trace, paired_outputs
from vitmask.numerics.judge import relative_error, rms
from vitmask.numerics.precision import noise_like, seeded


def source_of_chance(trace: Trace, tolerance: float) -> ModuleCall | None:
    """The first module whose output changes with the seed, even with dropout held still."""
    return _where_they_part(trace, trace.again(seed=1), tolerance)


def randomness(trace: Trace, tolerance: float) -> Difference | None:
    """The first module that is random in this pass, which is in eval mode."""
    if rated := [(call, draw.rate) for call in trace.calls for draw in call.draws if draw.rate]:
        culprit: ModuleCall | None = rated[0][0]
        cause = (
            f"Dropout at rate {rated[0][1]:g} is left on in eval. F.dropout needs training=self.training, "
            "and SDPA needs dropout_p=0 in eval mode."
        )
    elif (culprit := source_of_chance(trace, tolerance)) or not trace.draws:
        cause = ""
    else:  # `rand` may decide nothing, as at a rate of 0
        culprit = _where_they_part(trace.again(uniform=1e-6), trace.again(uniform=1 - 1e-6), tolerance)
        cause = "A dropout by hand does not look at self.training."
    if culprit is None:
        return None
    finding = f"{place(culprit.name)} is random: the same input gives another output each time."
    return Difference("randomness", finding, cause, culprit.name)


def _where_they_part(before: Trace, after: Trace, tolerance: float) -> ModuleCall | None:
    if all(relative_error(a, b) <= tolerance for a, b in paired_outputs(before.result, after.result)):
        return None
    return first_to_change(before, after, lambda a, b: relative_error(a, b) > tolerance) or before.root


def mixing_difference(pair: TracePair) -> tuple[Difference | None, bool]:
    """Where the images mix in `mine`, and whether they do in `stock` too, which makes it no difference."""
    images, options = tensors_in(pair.mine.inputs)[0], (pair.tolerance, not pair.agree)
    # Tokens may come as (tokens, batch, width). The batch axis is the one that `stock` keeps apart.
    axes = [axis for axis in range(2 if images.ndim == 3 else min(images.ndim, 1)) if images.shape[axis] > 1]
    axis = next((axis for axis in axes if not _mixing(pair.stock, axis, *options)), None)
    if axis is None or not (culprit := _mixing(pair.mine, axis, *options)):
        return None, bool(axes) and axis is None and images.ndim == 4
    finding = (
        f"the images of a batch influence each other in {place(culprit.name)}: when one changes, so does "
        "what it computes for the others."
    )
    cause = "An attention, softmax, norm or reshape runs across the batch axis. Check batch_first."
    return Difference("mixing", finding, cause, culprit.name), False


def _mixing(trace: Trace, axis: int, tolerance: float, look_inside: bool) -> ModuleCall | None:
    """The first module in which a change to the first image reaches more than its share of the values.

    The result alone may not show it. If tokens attend across the batch, class tokens see only each other.
    """
    images = tensors_in(trace.inputs)[0]
    batch, disturbed = images.shape[axis], images.clone()
    disturbed.select(axis, 0).copy_(_another_image(images.select(axis, 0)))

    def has_spread(before: Tensor, after: Tensor) -> bool:
        if before.shape != after.shape or batch not in before.shape or not before.is_floating_point():
            return False
        return ((before - after).abs() > tolerance * rms(before)).sum().item() * batch > before.numel()

    after = trace.again(inputs=map_tensors(lambda x: disturbed if x is images else x, trace.inputs))
    culprit = first_to_change(trace, after, has_spread)
    if any(has_spread(*outputs) for outputs in paired_outputs(trace.result, after.result)):
        return culprit or trace.root
    return culprit if look_inside else None


def with_a_second_image(inputs: Inputs) -> Inputs | None:
    """A batch of two in place of a batch of one, in which images cannot mix. None for any other batch."""
    images = tensors_in(inputs)[0]

    def doubled(tensor: Tensor) -> Tensor:
        if tensor.shape[:1] != (1,):
            return tensor
        return torch.cat([tensor, _another_image(tensor, seed=1) if tensor is images else tensor])

    return None if images.ndim < 2 or len(images) > 1 else map_tensors(doubled, inputs)


def _another_image(image: Tensor, seed: int = 0) -> Tensor:
    if not image.is_floating_point():
        return image.flatten().flip(0).view_as(image)
    return image + noise_like(image, seeded(seed + 7919)) * (rms(image) or 1)
