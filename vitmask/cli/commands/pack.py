"""`vitmask pack`"""

from pathlib import Path

from vitmask.data.packing import pack
from vitmask.processes import StopSignals, usable_cores


def run(
    source: Path, target: Path, short_side: int | None, shard_size: int, workers: int | None, max_pixels: int
) -> int:
    with StopSignals():
        options = {"shard_size": shard_size, "workers": workers or usable_cores(), "max_pixels": max_pixels}
        pack(source.expanduser().absolute(), target.expanduser(), short_side=short_side, **options)
    return 0
