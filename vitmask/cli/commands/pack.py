"""`vitmask pack`"""

from pathlib import Path

from vitmask.data.shards import pack
from vitmask.distributed.cores import usable_cores
from vitmask.distributed.signals import StopSignals


def run(
    source: Path, target: Path, short_side: int | None, shard_size: int, workers: int | None, max_pixels: int
) -> int:
    with StopSignals():
        options = {"shard_size": shard_size, "workers": workers or usable_cores(), "max_pixels": max_pixels}
        pack(source.expanduser().absolute(), target.expanduser(), short_side=short_side, **options)
    return 0
