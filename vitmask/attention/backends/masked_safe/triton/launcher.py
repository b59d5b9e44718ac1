"""`Launcher`: starts Triton kernels, and remembers which compiled one serves calls of one layout."""

import functools
from collections.abc import Hashable
from typing import Any

from torch import Tensor

from vitmask.attention.backends.masked_safe.triton.tiling import Tiles

Grid = tuple[int, int, int]


class Launcher:
    """To find the compiled kernel, Triton would inspect every argument at every launch, which is slow."""

    def __init__(self) -> None:
        self.compiled: dict[tuple[Any, Tiles], Any] = {}

    def __call__(self, kernel: Any, grid: Grid, tiles: Tiles, *arguments: Any) -> None:
        own, step, warps, stages, registers = tiles
        if (compiled := self.compiled.get((kernel.fn, tiles))) is not None:
            compiled[grid](*arguments, own, step)
        else:
            options = {"num_warps": warps, "num_stages": stages, "maxnreg": registers}
            self.compiled[kernel.fn, tiles] = kernel[grid](*arguments, own, step, **options)


def launcher_for(tensors: tuple[Tensor | None, ...], options: Hashable) -> Launcher:
    """Every argument of its launches must follow from these. Triton specialises on sizes and alignment."""
    layouts = [None if t is None else (t.dtype, t.shape, t.stride(), t.data_ptr() % 16) for t in tensors]
    return _launcher(options, *layouts)


@functools.lru_cache(maxsize=1024)
def _launcher(*key: Hashable) -> Launcher:
    return Launcher()
