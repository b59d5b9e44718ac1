"""Whether a job continues the run that its directory holds, starts afresh there, or is refused."""

from vitmask.errors import RunError
from vitmask.runs.directory import Record, RunDirectory
from vitmask.runs.recipe import recipe_of
from vitmask.settings.attention import own_code
from vitmask.settings.keys import differing_keys

_ELSEWHERE = "Undo that to continue it, or give the new run another hydra.run.dir."


def earlier_run(run: RunDirectory, record: Record) -> Record | None:
    """The run in this directory that `record` continues, if there is one."""
    has_work = run.checkpoints() or (run.metrics.path.exists() and run.metrics.path.stat().st_size > 0)
    if not run.record_file.exists():
        if has_work:
            raise RunError(f"{run.path} holds results but no run.json. Choose another hydra.run.dir.")
        return None
    run.refuse_if_watched("Choose another hydra.run.dir.")
    earlier = run.read()
    if not has_work:  # it stopped before its first step, so there is nothing to lose
        return None
    if earlier.get("kind") == "eval":
        raise RunError(f"{run.path} holds an evaluation. Choose another hydra.run.dir.")
    old, new = recipe_of(earlier["config"]), recipe_of(record["config"])
    changes = [f"{key} was {old.get(key)} and is now {new.get(key)}" for key in differing_keys(old, new)]
    for split, title in (("train", "training"), ("val", "validation")):
        before, after = (
            f"{r['data']['images'][split]:,} images, {r['data']['fingerprint'][split]}"
            for r in (earlier, record)
        )
        # A validation image that stopped the run has to be mended, and nothing was scored with it yet.
        if before != after and (split == "train" or any("val/loss" in row for row in run.metrics.read())):
            changes.append(f"the {title} data was ({before}) and is now ({after})")
    if (before := earlier["config"].get("from_run")) != (after := record["config"]["from_run"]):
        changes.append(f"from_run was {before} and is now {after}")
    if run.checkpoints() and not changes:
        config = record["config"]
        known_by = "fingerprint" if "fingerprint" in earlier["attention"] else "source"  # as in vitmask 0.1
        if earlier["attention"][known_by] != record["attention"][known_by]:
            changes.append(f"the code of {' or '.join(own_code(config['attention']).values())} has changed")
        if earlier.get("model_source") != record["model_source"]:
            changes.append(f"the code of {config['model']['_target_']} has changed")
    if changes:
        raise RunError("\n  ".join([f"{run.path} holds a different run:", *changes]) + f"\n{_ELSEWHERE}")
    return earlier
