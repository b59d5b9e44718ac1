"""Parameters that are missing, extra, frozen, or drawn from another distribution."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from vitmask.numerics.diff.matching import Link, Matching, Piece
from vitmask.numerics.diff.report import Difference, Kind, listed, pattern_of
from vitmask.numerics.diff.scratch import unregistered

_FALSE_ALARMS = 1e-4  # the chance that a right model gets one, however many tensors it has
_SAMPLE = 50_000
_SMALLEST_GAP = 0.01  # between two cumulative distributions; drawing in half precision moves them less


def parameter_differences(
    stock: nn.Module, mine: nn.Module, matching: Matching, *, init: bool
) -> Iterator[Difference]:
    """The differences between the parameters of the models as the user gave them."""
    theirs, ours = dict(stock.named_parameters()), dict(mine.named_parameters())
    if outside := [name for name in unregistered(mine) if name not in unregistered(stock)]:
        finding = f"No optimiser will find the parameters of {listed(outside)}."
        cause = "The modules are in a plain list or dict. Use nn.ModuleList or nn.ModuleDict."
        yield Difference("frozen", finding, cause, parameters=tuple(outside))
    missing, extra = matching.unmatched(stock, mine)
    yield from _only_in("missing", "`mine` lacks {} `stock`'s {}.", missing, theirs, mine, "mine")
    yield from _only_in("extra", "`stock` lacks {} `mine`'s {}.", extra, ours, stock, "stock")

    for trains, finding in (
        (False, "Frozen in `mine` (requires_grad=False), but not in `stock`: {}."),
        (True, "Frozen in `stock`, but not in `mine`: {}."),
    ):
        names = [
            own.name
            for other, own in matching.links
            if ours[own.name].requires_grad == trains != theirs[other.name].requires_grad
        ]
        if names:
            yield Difference("frozen", finding.format(listed(names)), parameters=tuple(dict.fromkeys(names)))
    if init:
        yield from _initialisations(theirs, ours, matching)


def not_loaded(stock: nn.Module, mine: nn.Module, matching: Matching) -> list[str]:
    """The weights that `mine` did not get, if it came with most of `stock`'s."""
    theirs, ours = dict(stock.named_parameters()), dict(mine.named_parameters())
    telling = [link for link in matching.links if not _is_constant(link.stock.of(theirs))]
    others = [link.mine.name for link in telling if not torch.equal(*map(_sample, link.of(theirs, ours)))]
    return others if 2 * len(others) < len(telling) else []


def _only_in(
    kind: Kind, finding: str, names: dict[str, bool], own: Mapping[str, Tensor], other: nn.Module, side: str
) -> Iterator[Difference]:
    others, buffers = dict(other.named_parameters(remove_duplicate=False)), dict(other.named_buffers())
    first_names = {id(weight): name for name, weight in other.named_parameters()}
    groups: dict[tuple[bool, str], list[str]] = {}
    for name, partly in names.items():
        cause = f"In `{side}` it is a buffer, which does not train." if name in buffers else ""
        if name in others and first_names[id(others[name])] != name:
            cause = f"`{side}` has one tensor under several names: weights are tied, or a layer is reused."
        elif name in others and others[name].shape != own[name].shape:
            cause = f"Its shape is {tuple(own[name].shape)}, but {tuple(others[name].shape)} in `{side}`."
        groups.setdefault((partly, cause), []).append(name)
    for (partly, cause), same in groups.items():
        text = finding.format("part of" if partly else "a counterpart of", listed(same, limit=6))
        yield Difference(kind, text, cause, parameters=tuple(same))


def _initialisations(
    theirs: Mapping[str, Tensor], ours: Mapping[str, Tensor], matching: Matching
) -> Iterator[Difference]:
    level = _FALSE_ALARMS / max(1, 2 * len(matching.links))
    groups: dict[tuple[str, bool], list[Link]] = {}
    for link in matching.links:
        if _drawn_differently(*link.of(theirs, ours), level):
            # q, k and v of every layer make one finding if they were drawn alike.
            is_constant = _is_constant(link.mine.of(ours))
            groups.setdefault((pattern_of(link.stock.name), is_constant), []).append(link)
    for links in groups.values():
        other, own = links[0]
        names = tuple(dict.fromkeys(link.mine.name for link in links))
        finding = (
            f"The initialisation of {listed(names)} is drawn from another distribution: "
            f"{_described(own.of(ours))} in `mine`, and {_described(other.of(theirs))} in `stock`."
        )
        cause = _initialisation_cause(links[0], theirs, ours)
        yield Difference("initialisation", finding, cause, parameters=names)


def _drawn_differently(theirs: Tensor, ours: Tensor, level: float) -> bool:
    """Kolmogorov-Smirnov tests of the values and of their magnitudes, which show a wrong scale sooner."""
    coarser = max(
        theirs.dtype, ours.dtype, key=lambda dtype: torch.finfo(dtype).eps if dtype.is_floating_point else 0
    )
    theirs, ours = (_sample(tensor).to(coarser).float() for tensor in (theirs, ours))
    if torch.equal(theirs, ours):
        return False
    if not ours.isfinite().all() or not theirs.isfinite().all():
        return bool(ours.isfinite().all() != theirs.isfinite().all())
    if len(ours) > 1 and (_is_constant(theirs) or _is_constant(ours)):
        return not torch.allclose(theirs, ours, atol=0)

    from scipy.stats import ks_2samp  # a second to import, and `make gpu` runs without it

    tests = (ks_2samp(a.numpy(), b.numpy()) for a, b in ((theirs, ours), (theirs.abs(), ours.abs())))
    return any(test.statistic > _SMALLEST_GAP and test.pvalue < level for test in tests)


def _sample(tensor: Tensor) -> Tensor:
    return tensor.flatten()[:: math.ceil(tensor.numel() / _SAMPLE) or 1].cpu()


def _is_constant(tensor: Tensor) -> bool:
    return not tensor.numel() or bool(tensor.min() == tensor.max())


def _described(tensor: Tensor) -> str:
    tensor = tensor.float()
    if not tensor.isfinite().all():
        return "NaN or infinite"
    if _is_constant(tensor):
        return f"all {tensor.max():.3g}"
    mean, deviation = tensor.mean(), tensor.std()
    kurtosis = ((tensor - mean) / deviation).pow(4).mean()
    family = "" if tensor.numel() < 500 else "uniform with " if kurtosis < 2 else "bell-shaped with "
    centre = f"mean {mean:.3g} and " if mean.abs() > deviation else ""
    return f"{family}{centre}deviation {deviation:.3g}"


def _initialisation_cause(link: Link, theirs: Mapping[str, Tensor], ours: Mapping[str, Tensor]) -> str:
    own = link.mine.of(ours).float()
    if not own.isfinite().all():
        return "It was made with torch.empty, and never filled."
    weight = ours.get(link.mine.name.removesuffix("bias") + "weight", ours[link.mine.name])
    if weight.ndim < 2 or _is_constant(own):
        return ""

    def is_uniform_within(tensor: Tensor, bound: float) -> bool:
        spread = abs(tensor.float().std().item() * 3**0.5 / bound - 1) * tensor.numel() ** 0.5
        return tensor.abs().max().item() <= bound * 1.01 and spread < 3

    def is_xavier(piece: Piece, parameters: Mapping[str, Tensor]) -> bool:
        return is_uniform_within(piece.of(parameters), (6 / sum(parameters[piece.name].shape)) ** 0.5)

    if is_uniform_within(own, weight[0].numel() ** -0.5):
        return "It still has the default initialisation of nn.Linear or nn.Conv2d."
    if is_xavier(link.mine, ours) and is_xavier(link.stock, theirs):
        return "Xavier's bound depends on the shape: q, k and v drawn apart are wider than one fused matrix."
    return ""
