"""Faults that no comparison with an oracle shows: in a variant's backward pass or softmax, and in dropout."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from vitmask.attention.call import Call
from vitmask.errors import UnsupportedArgumentError
from vitmask.numerics.mistakes import WRONG_AXIS
from vitmask.numerics.oracle import distance, norm, reference_of
from vitmask.numerics.precision import noise_like, seeded
from vitmask.numerics.runner import LOSS, Results, Runner

# No one step suits both a function that rounds to float32 inside and one with kinks, such as top-k.
_STEPS = (1e-6, 1e-4, 1e-3, 1e-2, 3e-2)
_TOLERANCE = 1e-3
_FLOOR = 1e-5  # of the output's size, for a gradient that is rightly zero
_COARSE_TOLERANCE, _COARSE_FLOOR = 2e-2, 0.3  # the same for a function that rounds to half precision inside
_DROPOUT_RATE = 0.25


class Fault(NamedTuple):
    """A fault's kind, as probes.jsonl has it under `fault_kind`, and a sentence on it for people."""

    kind: Literal["wrong_backward", "detached", "softmax_axis", "dropout", "extra_loss"]
    sentence: str


def wrong_gradient(runner: Runner, call: Call, upstream: Tensor) -> Fault | None:
    """The first gradient of the output that does not predict the slope that finite differences measure."""
    return _unlike_its_slope(runner, call, upstream, runner.differentiate(call, upstream))


def wrong_side_output(runner: Runner, call: Call) -> Fault | None:
    """A wrong gradient of an extra loss or a newly shared tensor, or a loss unlike the reference's.

    A gradient of zero is taken as meant, since a loss often has a detached target. Only a loss that has no
    gradient at all is not.
    """
    for name, (upstream, results) in side_results(runner, call).items():
        is_loss, own = name.startswith(LOSS), replace(runner, returns=name)
        moving = {part: result for part, result in results.items() if part == "output" or result.any()}
        fault = _unlike_its_slope(own, call, upstream, results if is_loss and len(moving) == 1 else moving)
        if is_loss and runner.yardstick == "reference" and not call.dropout_p:
            fault = fault or _unlike_the_reference(own, call, upstream, results)
        if fault:
            return fault
    return None


def _unlike_the_reference(runner: Runner, call: Call, upstream: Tensor, results: Results) -> Fault | None:
    """A difference in the loss that `runner` returns, or in its gradients, if the reference adds it too."""
    name, reference, wide = runner.returns, reference_of(runner), call.to(torch.float64)
    try:
        if name not in reference.side_outputs(wide.cloned()):
            return None
    except UnsupportedArgumentError:
        return None
    truth = replace(reference, returns=name).differentiate(wide, upstream)
    is_coarse = _rounds_coarsely(replace(runner, returns=None), call)
    for part in (part for part in truth if part in results):
        size = norm(truth[part]) + _FLOOR * norm(truth["output"]) + 1e-30
        if (error := distance(results[part], truth[part]) / size) > (
            _COARSE_TOLERANCE if is_coarse else _TOLERANCE
        ):
            what = name if part == "output" else f"{runner.describe(part)} of the {name}"
            return Fault("extra_loss", f"The {what} differs from the reference's by {error:.1e}.")
    return None


def side_results(runner: Runner, call: Call) -> dict[str, tuple[Tensor, Results]]:
    """For each of the `Runner.side_outputs`, a random upstream gradient and the results for it."""
    with torch.no_grad():
        outputs = runner.side_outputs(call.cloned())
    upstream = {name: noise_like(output, seeded(1)) * output.isfinite() for name, output in outputs.items()}
    return {
        name: (given, replace(runner, returns=name).differentiate(call, given))
        for name, given in upstream.items()
    }


def _unlike_its_slope(runner: Runner, call: Call, upstream: Tensor, results: Results) -> Fault | None:
    (_, output), *gradients = results.items()

    def weighed(output: Tensor) -> Tensor:
        return torch.where(upstream == 0, 0, output * upstream)  # shared scores may be -inf

    generator, size = seeded(), norm(weighed(output))

    def predicts(part: str, gradient: Tensor, direction: Tensor, allowed: float) -> bool:
        def loss(step: float) -> float:
            return weighed(_moved_output(runner, call, part, step * direction)).sum().item()

        predicted = (gradient * direction).sum().item()
        return any(abs((loss(step) - loss(-step)) / (2 * step) - predicted) <= allowed for step in _STEPS)

    for part, gradient in gradients:
        # Noise finds a gradient that points the wrong way. The gradient itself finds one of the wrong length.
        gradient = gradient.double()
        noise, along = noise_like(gradient, generator), gradient / max(norm(gradient), 1e-30)
        allowed = _TOLERANCE * norm(gradient) + _FLOOR * size
        if all(predicts(part, gradient, direction, allowed) for direction in (noise, along)):
            continue
        if _rounds_coarsely(
            replace(runner, returns=None), call
        ):  # its slopes are noisy, and only long steps show them
            length = gradient.numel() ** 0.5
            allowed = _COARSE_TOLERANCE * norm(gradient) * length + _COARSE_FLOOR * size
            if all(predicts(part, gradient, direction, allowed) for direction in (noise, along * length)):
                continue
        options = "".join(f" with {option}" for option in call.needed_options())
        whose = (
            ""
            if runner.returns is None
            else f" of {'the ' * runner.returns.startswith(LOSS)}{runner.returns}"
        )
        disagrees = f"The {runner.describe(part)}{whose}{options} disagrees with finite differences"
        if gradient.any():
            return Fault("wrong_backward", f"{disagrees}: the backward pass is wrong.")
        return Fault("detached", f"{disagrees}: a path is detached.")
    return None


def _rounds_coarsely(runner: Runner, call: Call) -> bool:
    """Whether it computes in TF32 or half precision: most of its outputs are then not smooth up close."""
    change = call.value.detach() * noise_like(call.value, seeded())
    before, here, after = (_moved_output(runner, call, "value", step * change) for step in (-1e-4, 0, 1e-4))
    is_rough = (after + before - 2 * here).abs() >= 0.1 * (after - before).abs()
    return bool(is_rough[here != 0].float().mean() > 0.5)


def _moved_output(runner: Runner, call: Call, part: str, change: Tensor) -> Tensor:
    """The output in float64, with `change` added to one input."""
    point = runner.inputs(call)[part].detach()
    with runner.with_inputs(call, {part: (point.to(change.device) + change).to(point)}) as (runner, call):
        return runner.output(call).double()


def wrong_softmax_axis(weights: Tensor | None) -> Fault | None:
    """Attention weights that sum to 1 over the queries or the heads, and not over the keys."""
    if weights is None or weights.ndim < 3:
        return None
    for axis, name in {-1: "keys", -2: "queries", -3: "heads"}.items():
        if weights.shape[axis] > 1 and (weights.sum(axis) - 1).abs().max() < 1e-4:
            sentence = f"{WRONG_AXIS.format(name)} If that is meant, give a reference."
            return None if axis == -1 else Fault("softmax_axis", sentence)
    return None


@torch.no_grad()
def wrong_dropout(
    attend: Callable[[Call], Tensor], like: Tensor, heads: int = 4, width: int = 64, *, rounds: bool
) -> Fault | None:
    """Dropout at the wrong rate or place, without its rescaling, or with a pattern that repeats.

    With two identity matrices side by side as values, the output shows the weights twice. The inputs have the
    dtype and device of `like`. A backend that `rounds` may rescale as coarsely as bf16 does.
    """
    shape, generator = (max(2, 16 // heads), heads, 32, width), seeded()
    query, key = (torch.randn(shape, generator=generator, device="cpu").to(like) for _ in range(2))
    identity = torch.eye(32).to(like).repeat(*shape[:2], 1, 2)
    weights, dropped, again = (
        attend(Call(query, key, identity.clone(), dropout_p=rate)).double()
        for rate in (0.0, _DROPOUT_RATE, _DROPOUT_RATE)
    )
    kept = dropped != 0
    if abs((share := 1 - kept.double().mean().item()) - _DROPOUT_RATE) > 0.02:  # six standard deviations
        return Fault("dropout", f"With dropout_p={_DROPOUT_RATE}, {share:.0%} of the weights are dropped.")
    if not torch.equal(*kept.chunk(2, dim=-1)):
        return Fault("dropout", "Dropout is applied to the output or the values, not to the weights.")
    factors = dropped[kept] / weights[kept] * (1 - _DROPOUT_RATE)
    if (factors - 1).abs().max() > max(1e-4, 4 * torch.finfo(torch.bfloat16 if rounds else like.dtype).eps):
        return Fault("dropout", "Dropout is not rescaled: divide the kept weights by 1 - dropout_p.")
    neighbours = (kept.transpose(0, axis)[:2] for axis in range(3) if kept.shape[axis] > 1)
    if torch.equal(kept, again != 0) or any(torch.equal(*pair) for pair in neighbours):
        return Fault("dropout", "Dropout repeats its pattern across calls, images, heads or queries.")
    return None
