"""Which parameter of one model is which of the other: by name, or else by order and shape."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from torch import Tensor, nn

from vitmask.numerics.diff.report import listed

_BIAS = re.compile(r"bias|beta|shift|offset|^b(_|\d|[qkvo]?$)|_b$")
_ROLE = re.compile(
    r"(?:^|[._])(?:w|b|to|fc)?(q|query|queries|k|kv|key|keys|v|value|values)(?:w|proj)?\d?(?:$|[._])"
)
_ONE_HEAD = re.compile(r"\.?\w*heads?\.\d+$")


class Piece(NamedTuple):
    """Some rows of a parameter, such as the query's third of a fused projection."""

    name: str
    start: int
    stop: int
    transposed: bool = False  # it is stored as (in, out)

    def of(self, tensors: Mapping[str, Tensor]) -> Tensor:
        return _as_rows(tensors[self.name].detach(), self.transposed)[self.start : self.stop]


class Link(NamedTuple):
    """Two pieces that play the same part."""

    stock: Piece
    mine: Piece

    def of(self, theirs: Mapping[str, Tensor], ours: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Both pieces, of these weights or gradients by name, in the shape of the second."""
        own = self.mine.of(ours)
        return self.stock.of(theirs).reshape(own.shape), own


@dataclass(frozen=True)
class Layer:
    """A weight and its bias, or a parameter that stands alone."""

    weight: str
    shape: tuple[int, ...]  # as (out, ...), without leading axes of size 1
    transposed: bool
    position: int  # by first use
    role: str  # q, k, v or nothing
    bias: str | None = None

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])


@dataclass(frozen=True)
class Matching:
    """The links between two models' parameters."""

    links: tuple[Link, ...]

    def partners(self) -> dict[str, tuple[str, ...]]:
        """For each matched parameter of `mine`, those of `stock`."""
        found: dict[str, tuple[str, ...]] = {}
        for stock, mine in self.links:
            found[mine.name] = (*found.get(mine.name, ()), stock.name)
        return found

    def unmatched(self, stock: nn.Module, mine: nn.Module) -> Iterator[dict[str, bool]]:
        """For each model, the parameters that the links do not cover, and whether they cover a part."""
        for side, model in enumerate((stock, mine)):
            weights, covered = dict(model.named_parameters()), Counter[str]()
            for link in self.links:
                covered[link[side].name] += link[side].of(weights).numel()
            yield {name: covered[name] > 0 for name in weights if covered[name] < weights[name].numel()}

    def __str__(self) -> str:
        partners, uses = self.partners(), Counter(link.stock.name for link in self.links)
        split = [name for name, theirs in partners.items() if uses[theirs[0]] > 1]
        fused = [name for name, theirs in partners.items() if len(theirs) > 1]
        renamed = [n for n, theirs in partners.items() if theirs != (n,) and n not in {*split, *fused}]
        parts = [f"{count} by name"] if (count := len(partners) - len(split + fused + renamed)) else []
        if renamed:
            example = f"{renamed[0]} to {partners[renamed[0]][0]}"
            parts.append(f"{len(renamed)} by order and shape, such as {example}")
        for how, names in (("split", split), ("fused", fused)):
            if sources := listed(source for name in names for source in partners[name]):
                parts.append(f"{len(names)} by order and shape, {how} from {sources}")
        return f"Parameters matched: {'; '.join(parts) or 'none'}."


def matchings(
    stock: nn.Module, mine: nn.Module, stock_used: dict[int, bool], mine_used: dict[int, bool]
) -> list[Matching]:
    """The plausible matchings, likeliest first. `used` is as in a trace's `TorchCalls`."""
    declared = _layers(stock, stock_used), _layers(mine, mine_used)
    by_use = sorted(declared[0], key=attrgetter("position")), sorted(declared[1], key=attrgetter("position"))
    found = [_match(*by_use, by_name=True)]
    if dict(stock.named_parameters()).keys() != dict(mine.named_parameters()).keys():
        # The same name may mean another layer, as it does once a Sequential has lost a dropout.
        found += [_match(*by_use, by_name=False), _match(*declared, by_name=True)]
    return list({frozenset(matching.links): matching for matching in found}.values())


def _layers(model: nn.Module, used: dict[int, bool]) -> list[Layer]:
    positions = {key: position for position, key in enumerate(used)}
    layers: list[Layer] = []
    for _, group in groupby(model.named_parameters(), key=lambda named: named[0].rpartition(".")[0]):
        own: list[Layer] = []
        for name, weight in sorted(group, key=lambda named: _is_bias(*named)):
            transposed = used.get(id(weight), False) and weight.ndim == 2
            shape = tuple(_as_rows(weight, transposed).shape)
            role = _ROLE.search(".".join(name.lower().split(".")[-2:]))
            layer = Layer(
                name, shape, transposed, positions.get(id(weight), len(used)), role[1][0] if role else ""
            )
            hosts = [host for host in own if host.shape[:1] == shape and not host.bias]
            if _is_bias(name, weight) and hosts:
                host = max(
                    hosts,
                    key=lambda host: (host.weight == name.replace("bias", "weight"), host.role == layer.role),
                )
                own[own.index(host)] = replace(host, bias=name)
            else:
                own.append(layer)
        layers += own
    return layers


def _is_bias(name: str, weight: Tensor) -> bool:
    return weight.ndim == 1 and bool(_BIAS.search(name.rpartition(".")[2].lower()))


def _as_rows(weight: Tensor, transposed: bool) -> Tensor:
    while weight.ndim > 1 and weight.shape[0] == 1:
        weight = weight[0]
    return weight.T if transposed and weight.ndim == 2 else weight[None] if weight.ndim == 0 else weight


def _match(stock: list[Layer], mine: list[Layer], by_name: bool) -> Matching:
    named = {(layer.weight, layer.shape): layer for layer in stock} if by_name else {}
    groups = [([named[key]], [layer]) for layer in mine if (key := (layer.weight, layer.shape)) in named]

    def left_over() -> tuple[list[Layer], list[Layer]]:
        theirs, ours = ({layer for group in groups for layer in group[side]} for side in (0, 1))
        return [x for x in stock if x not in theirs], [x for x in mine if x not in ours]

    # What one alignment leaves came in another order, such as a class token before the patch embedding.
    while aligned := _aligned(*map(_in_qkv_order, left_over())):
        groups += aligned
    return Matching(tuple(link for group in groups for link in _links(*group)))


def _in_qkv_order(layers: list[Layer]) -> list[Layer]:
    """The layers with each attention's projections in a fused one's order, however they were written."""

    def attention_of(layer: Layer) -> str | None:
        module = layer.weight.rpartition(".")[0]
        is_child = _ROLE.search(module.rpartition(".")[2].lower())
        return _ONE_HEAD.sub("", module.rpartition(".")[0] if is_child else module) if layer.role else None

    return [
        layer
        for attention, run in groupby(layers, key=attention_of)
        for layer in (
            run if attention is None else sorted(run, key=lambda x: (x.width == 1, "qkv".index(x.role)))
        )
    ]


def _aligned(stock: list[Layer], mine: list[Layer]) -> list[tuple[list[Layer], list[Layer]]]:
    """The alignment of two sequences that matches most. One layer may stand for several in a row."""
    best: dict[tuple[int, int], tuple[float, int, int]] = {}  # the score from here on, and the step to take
    for i in range(len(stock), -1, -1):
        for j in range(len(mine), -1, -1):
            steps = [(0.0, 1, 0)] * (i < len(stock)) + [(0.0, 0, 1)] * (j < len(mine))
            if len(steps) == 2:
                steps[:0] = [(_likeness(stock[i], mine[j]) + n, 1, n) for n in _parts(stock[i], mine, j)]
                steps[:0] = [(_likeness(stock[i], mine[j]) + n, n, 1) for n in _parts(mine[j], stock, i)]
            scored = [(score + best[i + a, j + b][0], a, b) for score, a, b in steps]
            best[i, j] = max(scored, key=lambda step: step[0], default=(0.0, 0, 0))
    groups, i, j = [], 0, 0
    while i < len(stock) and j < len(mine):
        _, a, b = best[i, j]
        if a and b:
            groups.append((stock[i : i + a], mine[j : j + b]))
        i, j = i + a, j + b
    return groups


def _parts(whole: Layer, layers: list[Layer], start: int) -> list[int]:
    """How many layers from `start` on make up `whole`, as a list of one, or else nothing."""
    rows = 0
    for index in range(start, len(layers)):
        rows += layers[index].shape[0]
        if (
            layers[index].width != whole.width
            or rows > whole.shape[0]
            or (index > start and whole.width == 1)
        ):
            break
        if rows == whole.shape[0]:
            return [index - start + 1]
    return []


def _likeness(stock: Layer, mine: Layer) -> float:
    """What a match scores besides its number of layers. The hints only break ties."""
    words = (set(re.split(r"[._]", layer.weight)) for layer in (stock, mine))
    return 1 + ((stock.bias is None) == (mine.bias is None)) / 4 + len(set.intersection(*words)) / 64


def _links(stock: list[Layer], mine: list[Layer]) -> Iterator[Link]:
    """The links between a single layer on one side, and those on the other that take its rows in turn."""
    start = 0
    for part in max(stock, mine, key=len):
        rows = part.shape[0]
        sides = [(part, 0) if len(side) > 1 else (side[0], start) for side in (stock, mine)]
        yield Link(*(Piece(layer.weight, at, at + rows, layer.transposed) for layer, at in sides))
        if len(biases := [Piece(layer.bias, at, at + rows) for layer, at in sides if layer.bias]) == 2:
            yield Link(*biases)
        start += rows
