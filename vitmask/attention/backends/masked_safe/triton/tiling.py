"""The tile sizes of the Triton kernels. They are fixed: autotuning could change the bits between two runs."""

from typing import NamedTuple

import torch


class Tiles(NamedTuple):
    """The sizes and the compiler's options for one kernel."""

    own: int  # the positions that one program writes: a power of two from 16 up, as is `step`
    step: int  # the positions of the other side that it takes at a time
    warps: int
    stages: int  # how many steps are loaded at once
    registers: int | None = 255  # for each thread. With None, ptxas may spill a few to fit one more program.


# For heads up to 64 wide, and for wider ones. Tested variants spill no register on sm_80 and sm_90, and fit
# into the 99 KB of shared memory that RTX cards have.
_HALF = {
    "forward": (Tiles(64, 64, 4, 3), Tiles(64, 32, 4, 3)),
    "query_gradient": (Tiles(64, 32, 4, 3), Tiles(32, 32, 8, 3)),
    "key_gradient": (Tiles(64, 32, 4, 3), Tiles(32, 32, 8, 3)),
    "bias_gradient": (Tiles(64, 32, 4, 3), Tiles(32, 16, 4, 3)),
}
_FLOAT32 = {
    "forward": (Tiles(32, 16, 4, 3), Tiles(16, 32, 8, 2)),
    "query_gradient": (Tiles(16, 32, 4, 3), Tiles(16, 16, 8, 3)),
    "key_gradient": (Tiles(16, 32, 4, 3), Tiles(16, 16, 8, 3)),
    "bias_gradient": (Tiles(16, 32, 4, 3, None), Tiles(16, 32, 4, 3, None)),
}
KERNELS = tuple(_HALF)
overrides: dict[str, Tiles] = {}  # by kernel: the other sizes that `make gpu` and the tests try


def tiles_for(kernel: str, dtype: torch.dtype, width: int) -> Tiles:
    return overrides.get(kernel) or (_FLOAT32 if dtype == torch.float32 else _HALF)[kernel][width > 64]
