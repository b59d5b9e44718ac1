"""What makes two jobs the same run: the same recipe, data and code. Only the same run may be resumed."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from vitmask.errors import RunError
from vitmask.redaction import without_secrets
from vitmask.runs.commands import for_shell
from vitmask.runs.directory import Record, RunDirectory
from vitmask.runs.upgrade import align_fingerprints
from vitmask.settings.attention import own_code
from vitmask.settings.keys import differing_keys, flatten

# Keys that decide where and how a run goes, and not what it learns.
_LOGISTICS = (
    "attention.label",
    "callbacks.",
    "checkpoint.",
    "data.exif_orientation",  # these four change the fingerprint wherever they change the data
    "data.label_column",
    "data.legacy_reading",
    "data.white_level",
    "data.max_unreadable",
    "data.max_pixels",
    "data.root",  # the fingerprint stands for the data
    "data.workers",
    "from_run",  # the record has the step at which it started
    "logger.",
    "model.follow_weights",
    "model.grad_checkpointing",
    "probes.",
    "sweep.",
    "trainer.",
)
_TRAINER_RECIPE = (
    "trainer.fast_dev_run",
    "trainer.limit_train_batches",
    "trainer.limit_val_batches",
    "trainer.max_epochs",
    "trainer.max_steps",
    "trainer.precision",
    "trainer.sync_batchnorm",
    "trainer.tf32",
)


def recipe_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """A run's recipe: the keys of its config that decide what it learns, as `section.key`."""
    flat = flatten(without_secrets(config))
    return {key: flat[key] for key in flat if key in _TRAINER_RECIPE or not key.startswith(_LOGISTICS)}


def earlier_run(run: RunDirectory, record: Record) -> Record | None:
    """The run in this directory that a job with `record` continues, or None. Raises if it is another run."""
    has_work = run.checkpoints() or (run.metrics.path.exists() and run.metrics.path.stat().st_size > 0)
    if not run.record_file.exists():
        if has_work:
            raise RunError(f"{run.path} holds results but no run.json. Choose another hydra.run.dir.")
        return None
    run.refuse_if_watched("Choose another hydra.run.dir.")
    if not has_work:  # it stopped before its first step, so there is nothing to lose
        return None
    earlier = run.read()
    if earlier["kind"] == "eval":
        raise RunError(f"{run.path} holds an evaluation. Choose another hydra.run.dir.")
    require_resumable(run)
    changes = _changed_settings(earlier["config"], record["config"]) + _changed_data(run, earlier, record)
    if run.checkpoints() and not changes:
        changes = _changed_code(earlier, record)
    if changes:
        remedy = "Undo that to continue it, or give the new run another hydra.run.dir."
        raise RunError("\n  ".join([f"{run.path} holds a different run:", *changes]) + f"\n{remedy}")
    return earlier


def with_sample_of(config: dict[str, Any], earlier: Path) -> dict[str, Any]:
    """The config with the part of the sample that an earlier run validated on, unless it names a part.

    `earlier` may be a run, one of its checkpoints, a sweep, or none of these.
    """
    data = config["data"]
    if data.get("name") != "sample" or data.get("_target_") or data.get("sample_val_images"):
        return config
    folder = RunDirectory.holding(earlier).path
    for path in (folder, *(file.parent for file in folder.glob("*/run.json"))):
        with suppress(RunError, OSError, KeyError):
            images = RunDirectory(path).read()["config"]["data"]["sample_val_images"]
            return config | {"data": data | {"sample_val_images": images}}
    return config


def lies_where_trained(run: RunDirectory) -> bool:
    """Whether the run is the user's own, as opposed to one that was moved or downloaded."""
    record, here = run.read(), run.path.resolve()
    places = [record["directory"]]
    if places == [None]:  # the first release stored only the command
        given = dict(part.partition("=")[::2] for part in record["command"])
        sweep = given.get("hydra.sweep.dir", f"outputs/{here.parent.name}")
        places = [given.get("hydra.run.dir", f"outputs/{here.name}"), f"{sweep}/{here.name}"]
    return any(
        path.is_absolute()
        and Path(os.path.realpath(path)) == here
        # /proc/self/cwd/run would fit on every machine.
        and not any(os.path.realpath(folder).startswith("/proc/") for folder in path.parents)
        for path in (Path(record["cwd"], place) for place in places)
    )


def require_resumable(run: RunDirectory) -> None:
    """Raises unless the directory holds a run of the trainer whose config can be run again."""
    run.refuse_if_watched("Resume it with that loop's own script.")
    record = run.read()
    if record["kind"] == "eval":
        raise RunError(
            f"{run.path} holds an evaluation, which has nothing to resume. Run `vitmask eval` again."
        )
    for key in record["attention"]["renamed_options"]:
        raise RunError(
            f"{run.path} cannot be resumed: its function took {key} as an argument, and vitmask now keeps "
            f"that key for itself. Rename the argument to own_{key.partition('.')[2]}, and go on in a new "
            f"run with `vitmask train {for_shell('from_run', run.path)}`."
        )


def _changed_settings(*configs: Mapping[str, Any]) -> list[str]:
    old, new = (recipe_of(config) | {"from_run": config["from_run"]} for config in configs)
    return [f"{key} was {old.get(key)} and is now {new.get(key)}" for key in differing_keys(old, new)]


def _changed_data(run: RunDirectory, earlier: Record, record: Record) -> list[str]:
    changes = []
    align_fingerprints([earlier, record])
    for split, title in (("train", "training"), ("val", "validation")):
        before, after = (
            f"{data['images'][split]:,} images, {data['fingerprint'][split]}"
            for data in (earlier["data"], record["data"])
        )
        # A validation image that stopped the run has to be mended, and nothing was scored with it yet.
        if before != after and (split == "train" or any("val/loss" in row for row in run.metrics.read())):
            changes.append(f"the {title} data was ({before}) and is now ({after})")
    if changes and earlier["config"]["data"]["legacy_reading"] > record["config"]["data"]["legacy_reading"]:
        changes.append("data.legacy_reading was true and is now false")
    return changes


def _changed_code(earlier: Record, record: Record) -> list[str]:
    config, code, changed = record["config"], record["attention"], []
    # A stored fingerprint covers either all that the code reaches, or its whole file.
    if earlier["attention"]["fingerprint"] not in (code["fingerprint"], code["source"]):
        changed.append(" or ".join(own_code(config["attention"]).values()))
    if earlier["model_source"] != record["model_source"]:
        changed.append(config["model"]["_target_"])
    return [f"the code of {address} has changed" for address in changed]
