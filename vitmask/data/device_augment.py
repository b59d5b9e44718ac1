"""RandAugment, flips and erasing by the batch: on the GPU for `augment.on_device`, and for small images.

timm draws the operations, exactly as it does for one image. The colour operations give Pillow's pixels to
within a level. Rotations, shears and shifts have Pillow's geometry, and torch's interpolation.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import autocontrast, equalize

from vitmask.errors import ConfigError

_LEVELS = 256
_BY_TABLE = ("Invert", "Posterize", "Solarize", "SolarizeAdd", "Brightness")  # each level on its own
_FIXED_TURNS = {"Flip": -1, "Erase": math.inf}
_WARPS = ("Rotate", "ShearX", "ShearY", "TranslateXRel", "TranslateYRel")


class Edit(NamedTuple):
    """One operation on one image."""

    kind: str
    numbers: Any  # a table of levels, a matrix, a factor, or for erasing (H, W, 4) RGBA pixels


class Edits(NamedTuple):
    """A batch's edits, in groups of one kind. Few tensors, because each is a trip from worker to device."""

    groups: list[tuple[str, int]]  # the kind, and how many rows of `places` and `numbers` it has
    places: Tensor  # (edits,): the image's place in the batch
    numbers: Tensor  # (edits, 256), padded with zeros
    overlays: Tensor  # (erased images, H, W, 4)

    @classmethod
    def of(cls, by_image: Sequence[list[Edit]]) -> "Edits | None":
        grouped = defaultdict[tuple[float, str], list[tuple[int, Any]]](list)
        for place, edits in enumerate(by_image):
            turns = itertools.count()
            for kind, numbers in edits:
                grouped[_FIXED_TURNS.get(kind) or next(turns), kind].append((place, numbers))
        if not grouped:
            return None
        groups = [(kind, grouped[turn, kind]) for turn, kind in sorted(grouped)]
        rows = [(kind, place, numbers) for kind, members in groups for place, numbers in members]
        padded, overlays = np.zeros((len(rows), _LEVELS), np.float32), []
        for row, (kind, _, numbers) in zip(padded, rows, strict=True):
            if kind == "Erase":
                overlays.append(numbers)
            else:
                row[: len(numbers)] = numbers
        return cls(
            [(kind, len(members)) for kind, members in groups],
            torch.tensor([place for _, place, _ in rows]),
            torch.from_numpy(padded),
            torch.from_numpy(np.array(overlays, np.uint8)),
        )

    def apply(self, pixels: Tensor) -> Tensor:
        """The edited copy of (n, H, W, 3) uint8 pixels. The host never waits for the device."""
        pixels, counts = pixels.clone(), [count for _, count in self.groups]
        for (kind, _), places, numbers in zip(
            self.groups, self.places.split(counts), self.numbers.split(counts), strict=True
        ):
            chosen = pixels.index_select(0, places)
            edited = _OPERATIONS[kind](chosen, self.overlays if kind == "Erase" else numbers)
            pixels.index_copy_(0, places, edited.to(torch.uint8))
        return pixels


class Planner:
    """A timm RandAugment policy that lists the operations it draws, in place of carrying them out."""

    def __init__(self, policy: Any, size: tuple[int, int], fill: tuple[int, ...], interpolation: str) -> None:
        self.policy, self.size, self.fill, self.interpolation = policy, size, fill, interpolation
        for operation in policy.ops:
            name = operation.name.removesuffix("Increasing")
            if name not in (*_BY_TABLE, *_WARPS, *_OPERATIONS):
                raise ConfigError(f"RandAugment's {name} runs only on the host. Set augment.on_device=false.")
            operation.aug_fn = functools.partial(self._noted, name, operation.aug_fn)
        policy.ops = np.array(policy.ops)  # which NumPy would make of the list for every image

    def __call__(self) -> list[Edit]:
        """One image's edits, drawn from the global generators as timm draws them."""
        return self.policy([])

    def _noted(self, name: str, on_host: Any, edits: list[Edit], *level: float, **_: Any) -> list[Edit]:
        if name in _BY_TABLE:
            return [*edits, Edit("Table", _table_of(on_host, *level))]
        if name in _WARPS:
            return [*edits, Edit(self.interpolation, (*_matrix(name, level[0], *self.size), *self.fill))]
        return [*edits, Edit(name, level)]


@functools.lru_cache(1024)
def _table_of(on_host: Callable[..., Image.Image], *level: float) -> np.ndarray:
    return np.asarray(on_host(Image.frombytes("L", (_LEVELS, 1), bytes(range(_LEVELS))), *level))[0]


def _matrix(name: str, amount: float, height: int, width: int) -> tuple[float, ...]:
    """A warp's affine matrix, as Pillow's: the pixel at (x, y) comes from (ax + by + c, dx + ey + f)."""
    cos, sin, x, y = math.cos(math.radians(amount)), math.sin(math.radians(amount)), width / 2, height / 2
    return {
        "Rotate": (cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y),
        "ShearX": (1, amount, 0, 0, 1, 0),
        "ShearY": (1, 0, 0, amount, 1, 0),
        "TranslateXRel": (1, 0, amount * width, 0, 1, 0),
        "TranslateYRel": (1, 0, 0, 0, 1, amount * height),
    }[name]


# Each operation takes (n, H, W, 3) uint8 and those images' numbers, and gives levels from 0 to 255.


def _warp(pixels: Tensor, numbers: Tensor, mode: str) -> Tensor:
    _, height, width, _ = pixels.shape
    y, x = (torch.arange(size, device=pixels.device) + 0.5 for size in (height, width))
    a, b, c, d, e, f = numbers[:, :6, None, None].unbind(1)
    source = [(a * x + b * y[:, None] + c) / width, (d * x + e * y[:, None] + f) / height]
    planes = torch.stack(source, dim=1).mul_(2).sub_(1)  # planes, since a short last axis is slow on a CPU
    grid, is_inside = planes.permute(0, 2, 3, 1), (planes >= -1) & (planes < 1)
    warped = F.grid_sample(pixels.permute(0, 3, 1, 2).float(), grid, mode, "border", align_corners=False)
    warped = warped.round_().clamp_(0, 255)
    return warped.where(is_inside[:, :1] & is_inside[:, 1:], numbers[:, 6:9, None, None]).permute(0, 2, 3, 1)


def _look_up(pixels: Tensor, tables: Tensor) -> Tensor:
    return tables.to(torch.uint8).gather(1, pixels.flatten(1).long()).view_as(pixels)


def _in_torchvision(pixels: Tensor, numbers: Tensor, operation: Callable[[Tensor], Tensor]) -> Tensor:
    return operation(pixels.permute(0, 3, 1, 2).contiguous()).permute(0, 2, 3, 1)


def _grey(pixels: Tensor) -> Tensor:
    """ITU-R 601 luma, in 16-bit fixed point."""
    red, green, blue = pixels.int().split(1, dim=-1)
    return (19595 * red + 38470 * green + 7471 * blue + 32768) >> 16


def _mean_grey(pixels: Tensor) -> Tensor:
    count = pixels.shape[1] * pixels.shape[2]
    return (_grey(pixels).sum((1, 2), keepdim=True) + count // 2) // count


def _smoothed(pixels: Tensor) -> Tensor:
    """A 3x3 mean in which the middle counts five times. The border stays."""
    levels = pixels.short()
    columns = levels[:, :-2] + levels[:, 1:-1] + levels[:, 2:]
    sums = columns[:, :, :-2] + columns[:, :, 1:-1] + columns[:, :, 2:] + 4 * levels[:, 1:-1, 1:-1]
    levels[:, 1:-1, 1:-1] = (sums + 6) // 13
    return levels


def _enhance(pixels: Tensor, numbers: Tensor, dulled: Callable[[Tensor], Tensor]) -> Tensor:
    """Pillow's ImageEnhance: a factor of 0 gives the dulled image, 1 the image, and more goes beyond it."""
    start = dulled(pixels).float()
    return (start + numbers[:, :1, None, None] * (pixels - start)).clamp(0, 255)


def _erase(pixels: Tensor, overlays: Tensor) -> Tensor:
    return overlays[..., :3].where(overlays[..., 3:] > 0, pixels)


_OPERATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    # A warp goes by the name of its interpolation.
    "bilinear": functools.partial(_warp, mode="bilinear"),
    "bicubic": functools.partial(_warp, mode="bicubic"),
    "Table": _look_up,
    "AutoContrast": functools.partial(_in_torchvision, operation=autocontrast),
    "Equalize": functools.partial(_in_torchvision, operation=equalize),
    "Color": functools.partial(_enhance, dulled=_grey),
    "Contrast": functools.partial(_enhance, dulled=_mean_grey),
    "Sharpness": functools.partial(_enhance, dulled=_smoothed),
    "Flip": lambda pixels, numbers: pixels.flip(2),
    "Erase": _erase,
}
