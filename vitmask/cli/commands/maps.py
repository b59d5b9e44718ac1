"""`vitmask maps`"""

import os
import sys
from pathlib import Path

from vitmask.cli.compose import compose
from vitmask.cli.instantiate import instantiate
from vitmask.cli.overrides import CommandLine
from vitmask.cli.stored import register_stored
from vitmask.errors import DataError
from vitmask.runs.directory import RunDirectory
from vitmask.settings import Settings
from vitmask.terminal import say, warn


def run(run_dir: Path, overrides: list[str], out: Path | None, query: list[int] | None) -> int:
    directory, checkpoint = RunDirectory.with_checkpoint(run_dir)
    images = [Path(argument) for argument in overrides if "=" not in argument or os.path.isfile(argument)]
    overrides = [argument for argument in overrides if Path(argument) not in images]
    for image in images:
        if not image.is_file():
            raise DataError(
                f"There is no image {image}. Name image files, or none for some of the run's own."
            )
    unused = ["callbacks", "logger", "checkpoint", "trainer", "augment", *(["data"] if images else [])]
    config = compose(overrides, register_stored(directory, CommandLine.parse(overrides), without=unused))
    config["model"] |= {"weights": str(checkpoint), "follow_weights": True, "new_head": False}
    config["model"]["use_ema"] &= any(argument.startswith("model.use_ema=") for argument in overrides)
    folder = out or directory.path / "maps"

    from vitmask.comparison.maps import write_maps
    from vitmask.training.job import Job
    from vitmask.training.maps import measure_maps

    job = Job("eval", Settings.parse(config), folder, ["vitmask", *sys.argv[1:]], instantiate)
    maps, left_out = measure_maps(job, images, (query[0], query[1]) if query else None)
    for reason, sites in left_out.items():
        warn(f"There is no map of {sites}: {reason}.")
    for file in write_maps(maps, job.settings.attention.title, folder):
        say(f"Wrote {file}")
    return 0
