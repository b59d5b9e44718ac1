"""`--best-of`: keep each backend's runs at its own best value of one setting.

The best of several noisy scores is too high. So the first third of the seeds choose the value, and only the
others are judged.
"""

import math
from collections import defaultdict
from dataclasses import replace
from statistics import fmean
from typing import Any

from vitmask.comparison.runs import Run, Tuning
from vitmask.errors import RunError
from vitmask.settings.keys import differing_keys, flatten
from vitmask.terminal import some_of


def keep_best(runs: list[Run], key: str) -> tuple[list[Run], list[str]]:
    """The runs to judge, with `key` left out of their configs, and notes on the choice."""
    configs = {run: flatten(run.record["config"]) for run in runs}
    varied = [name for name in differing_keys(*configs.values()) if name not in ("seed", "attention.name")]
    if key not in varied:
        others = f"They differ in {some_of(varied)}." if varied else f"Sweep it first: -m {key}=A,B,C"
        raise RunError(
            f"--best-of {key} has nothing to choose from, since no two runs differ in it. {others}"
        )

    families: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        record = run.record | {"config": _without(run.record["config"], key)}
        rest = replace(run, record=record, tuning=Tuning(key, configs[run].get(key)))
        families[repr((rest.title, sorted(rest.setting().items())))].append(rest)

    choosing: set[int] = set()
    chosen, notes = [], []
    for family in families.values():
        values = list({repr(_value(run)): _value(run) for run in family}.values())
        seeds = sorted({run.seed for run in family})
        first = seeds[: math.ceil(len(seeds) / 3)] if len(values) > 1 else []
        best = max(values, key=lambda value: _score([r for r in family if _value(r) == value], first))
        choosing.update(first)
        chosen += [run for run in family if _value(run) == best]
        if edge := _edge(best, values):
            notes.append(
                f"The best {key} of {family[0].title} is {best}, at the edge of those tried: try {edge} ones."
            )

    judged = [run for run in chosen if run.seed not in choosing]
    seeds_text = f"seed{'s' * (len(choosing) > 1)} {some_of(map(str, sorted(choosing)))}"
    if len({run.title for run in judged}) < len({run.title for run in chosen}):
        raise RunError(
            f"--best-of chooses each {key} on {seeds_text}, and a backend has no other seed to be judged on. "
            "Judging it on the same one would flatter it. Train at least one more seed."
        )
    how = f"Each backend's {key} was chosen on {seeds_text}. Only the other seeds are judged."
    return judged, [how, *notes] if choosing else notes


def _value(run: Run) -> Any:
    assert run.tuning is not None
    return run.tuning.value


def _score(runs: list[Run], seeds: list[int]) -> tuple[int, float]:
    """A value at which a run failed loses to any at which all finished."""
    scores = {run.seed: run.final["val/top1"] for run in runs if run.seed in seeds and run.finished}
    return len(scores), fmean(scores.values()) if scores else 0.0


def _edge(best: Any, values: list[Any]) -> str | None:
    if len(values) < 2 or not all(type(value) in (int, float) for value in values):
        return None
    return "higher" if best == max(values) else "lower" if best == min(values) else None


def _without(config: dict[str, Any], key: str) -> dict[str, Any]:
    section, _, rest = key.partition(".")
    if key in config or not isinstance(config.get(section), dict):
        return {name: value for name, value in config.items() if name != key}
    return config | {section: _without(config[section], rest)}
