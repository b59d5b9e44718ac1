"""The tile sizes of the Triton kernels. They are fixed: autotuning could change the bits between two runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from vitmask.errors import AttentionError


class Tiles(NamedTuple):
    """The sizes and the compiler's options for one kernel."""

    own: int  # the positions that one program writes
    step: int  # the positions of the other side that it takes at a time
    warps: int
    stages: int  # how many steps are loaded at once
    registers: int | None = 255  # for each thread. With None, ptxas may spill a few to fit one more program.


# For heads up to 64 wide, and for wider ones. They are chosen so that tested variants spill no register.
_HALF = {
    "forward": (Tiles(64, 64, 4, 3), Tiles(64, 32, 4, 3)),
    "query_gradient": (Tiles(64, 32, 4, 3), Tiles(32, 32, 8, 3)),
    "key_gradient": (Tiles(64, 32, 4, 3), Tiles(32, 32, 8, 3)),
    "bias_gradient": (Tiles(64, 32, 4, 3), Tiles(32, 16, 4, 3)),
}
_FLOAT32 = {
    "forward": (Tiles(32, 16, 4, 3), Tiles(16, 32, 8, 3)),
    "query_gradient": (Tiles(16, 32, 4, 3), Tiles(16, 16, 8, 3)),
    "key_gradient": (Tiles(16, 32, 4, 3), Tiles(16, 16, 8, 3)),
    "bias_gradient": (Tiles(16, 32, 4, 3, None), Tiles(16, 32, 4, 3, None)),
}
chosen: dict[str, Tiles] = {}  # for all threads, since autograd runs a GPU's backward pass in its own


def tiles_for(kernel: str, dtype: torch.dtype, width: int) -> Tiles:
    return chosen.get(kernel) or (_FLOAT32 if dtype == torch.float32 else _HALF)[kernel][width > 64]


@contextmanager
def using_tiles(**tiles: Tiles) -> Iterator[None]:
    """A block in which the named kernels take these sizes, as in `using_tiles(forward=Tiles(...))`."""
    for kernel, sizes in tiles.items():
        if kernel not in _HALF:
            raise AttentionError(f"There is no Triton kernel {kernel!r}. Choose from {', '.join(_HALF)}.")
        if any(size < 16 or size.bit_count() != 1 for size in (sizes.own, sizes.step)):
            raise AttentionError(f"{sizes} is not valid: `own` and `step` are powers of two, from 16 up.")
    before = dict(chosen)
    chosen.update(tiles)
    try:
        yield
    finally:
        chosen.clear()
        chosen.update(before)
