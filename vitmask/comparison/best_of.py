"""`--best-of KEY`: each arm at its own best value of a setting.

The best of several noisy scores is too high. So the first third of the seeds choose the value, and only the
others are judged.
"""

import math
from dataclasses import replace
from statistics import fmean
from typing import Any

from vitmask.comparison.labels import identify, is_number, runs_by
from vitmask.comparison.runs import Run, Tuning
from vitmask.errors import RunError
from vitmask.settings.keys import differing_keys, flatten
from vitmask.terminal import some_of


def keep_best(runs: list[Run], key: str) -> tuple[list[Run], list[str]]:
    """The runs to judge, with `key` moved from their config to their `tuning`, and notes on the choice."""
    configs = {run.path: flatten(run.config) for run in runs}
    varied = [name for name in differing_keys(*configs.values()) if name not in ("seed", "attention.name")]
    if key not in varied:
        others = f"They differ in {some_of(varied)}." if varied else f"Sweep it first: -m {key}=A,B,C"
        raise RunError(
            f"--best-of {key} has nothing to choose from, since no two runs differ in it. {others}"
        )
    if any(run.record["data"].get("unnamed_test") for run in runs):
        raise RunError(
            f"--best-of would choose {key} on the test images, which stood in for a missing val. Train with "
            "data.val_fraction=0.1, or with data.val_split=test to choose on them all the same."
        )
    values = {path: config.get(key) for path, config in configs.items()}
    runs = [
        replace(run, record=run.record | {"config": _without(run.config, key)}, tuning=Tuning(key, value))
        for run, value in zip(runs, values.values(), strict=True)
    ]
    labels = {run: replace(identity, suffix="").label() for run, identity in identify(runs).items()}

    choosing: set[int] = set()
    chosen, notes = [], []
    for label, family in runs_by(runs, labels.__getitem__).items():
        tries = list(runs_by(family, lambda run: repr(values[run.path])).values())
        seeds = sorted({run.seed for run in family})
        first = seeds[: math.ceil(len(seeds) / 3)] if len(tries) > 1 else []
        chosen += (best := max(tries, key=lambda tried: _score(tried, first)))
        choosing.update(first)
        value = values[best[0].path]
        if edge := _edge(value, [values[tried[0].path] for tried in tries]):
            notes.append(
                f"The best {key} of {label} is {value}, at the edge of those tried: try {edge} ones."
            )

    judged = [run for run in chosen if run.seed not in choosing]
    seeds_text = f"seed{'s' * (len(choosing) > 1)} {some_of(map(str, sorted(choosing)))}"
    if {labels[run] for run in judged} != set(labels.values()):
        raise RunError(
            f"--best-of chooses each {key} on {seeds_text}, and an arm has no other seed to be judged on. "
            "Judging it on the same one would flatter it. Train at least one more seed."
        )
    how = f"Each arm's {key} was chosen on {seeds_text}. Only the other seeds are judged."
    return judged, [how, *notes] if choosing else notes


def _score(runs: list[Run], seeds: list[int]) -> tuple[int, float]:
    """How many of those seeds finished, and their mean top-1. So a value at which a run failed loses."""
    scores = {run.seed: run.final["val/top1"] for run in runs if run.seed in seeds and run.finished}
    return len(scores), fmean(scores.values()) if scores else 0.0


def _edge(best: Any, values: list[Any]) -> str | None:
    """The direction in which to search on, if the best value is the highest or lowest number tried."""
    if len(values) < 2 or not all(map(is_number, values)):
        return None
    return "higher" if best == max(values) else "lower" if best == min(values) else None


def _without(config: dict[str, Any], key: str) -> dict[str, Any]:
    section, _, rest = key.partition(".")
    if key in config or not isinstance(config.get(section), dict):
        return {name: value for name, value in config.items() if name != key}
    return config | {section: _without(config[section], rest)}
