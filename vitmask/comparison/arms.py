"""Sorting runs into arms, and arms into groups.

An arm is the runs of one backend that differ only by seed. A group is the arms that differ only in attention.
Each is compared with the group's baseline, in pairs of runs that share a seed.
"""

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, TypeVar

from vitmask.comparison.runs import Omission, Run, Tuning
from vitmask.errors import RunError
from vitmask.settings.attention import title_options
from vitmask.settings.keys import differing_keys, flatten
from vitmask.targets import short_name
from vitmask.terminal import some_of

Pair = tuple[Run, Run]  # an arm's run, and the baseline's with the same seed
_Key = TypeVar("_Key", bound=Hashable)

_USUAL_BASELINES = ("stock", "sdpa", "baseline", "masked_safe", "reference")


@dataclass(frozen=True)
class Group:
    """Arms that differ only in attention."""

    title: str  # the settings that set it apart; empty if it is the only group
    arms: dict[str, list[Run]]  # by backend, the baseline first; one run for each seed
    baseline: str | None  # None if every backend crashed

    def finished(self, backend: str | None) -> dict[int, Run]:
        """An arm's finished runs, by seed."""
        return {run.seed: run for run in self.arms.get(backend or "", []) if run.finished}

    def pairs(self, backend: str) -> list[Pair]:
        """An arm's run and the baseline's, for each seed that both finished."""
        theirs = {} if backend == self.baseline else self.finished(self.baseline)
        return [(run, theirs[seed]) for seed, run in self.finished(backend).items() if seed in theirs]


def group_runs(
    runs: list[Run], unstarted: list[Run], asked: str | None
) -> tuple[str | None, list[Group], list[Omission]]:
    """The baseline's name, the groups, and the runs that are in no pair. `asked` is from `--baseline`."""
    names = _backend_names(runs)
    has_several = len(set(names.values())) > 1
    baseline = _choose_baseline(_by([*runs, *unstarted], lambda run: names.get(run, run.title)), asked)
    titles = _group_titles(runs, unstarted, names)
    omissions = [run.omission() for run in (*runs, *unstarted) if not run.finished]

    by_title: dict[str, dict[str, dict[int, Run]]] = defaultdict(lambda: defaultdict(dict))
    # Where a seed ran twice, the latest finished run counts.
    for run in sorted(runs, key=lambda run: (run.seed, run.finished, run.record["created"])):
        by_seed = by_title[titles[run]][names[run]]
        if (earlier := by_seed.get(run.seed)) and earlier.finished:
            reason = f"{run.path} has the same backend and seed."
            omissions.append(Omission(earlier.path, "duplicate", reason))
        by_seed[run.seed] = run
    if has_several and all(len(backends) == 1 for backends in by_title.values()):
        lines = [f"  {', '.join(backends)}: {title}" for title, backends in sorted(by_title.items())]
        advice = "Train them with the same settings, or let each have its best value with --best-of KEY."
        raise RunError("\n".join(["These runs differ in more than attention and seed:", *lines, advice]))
    for run in unstarted:  # it gets a row where its backend would otherwise be missing
        if titles[run] in by_title:
            by_title[titles[run]].setdefault(run.title, {0: run})

    groups = []
    for title, backends in sorted(by_title.items()):
        arms = {name: list(by_seed.values()) for name, by_seed in sorted(backends.items())}
        own = _choose_baseline(arms, None) if baseline in arms and _has_crashed(arms[baseline]) else baseline
        groups.append(Group(title, dict(sorted(arms.items(), key=lambda item: item[0] != own)), own))
        omissions += _unpaired(groups[-1]) if has_several else []
    return baseline, groups, omissions


def keep_best(runs: list[Run], key: str) -> tuple[list[Run], list[str]]:
    """For `--best-of`: each backend's runs at its own best value of `key`, and notes on the choice.

    The best of several noisy scores is too high. So the first third of the seeds choose the value, and only
    the others are returned. Their configs lack `key`, so that they fall into one group.
    """
    configs = {run.path: flatten(run.config) for run in runs}
    varied = [name for name in differing_keys(*configs.values()) if name not in ("seed", "attention.name")]
    if key not in varied:
        others = f"They differ in {some_of(varied)}." if varied else f"Sweep it first: -m {key}=A,B,C"
        raise RunError(
            f"--best-of {key} has nothing to choose from, since no two runs differ in it. {others}"
        )
    values = {path: config.get(key) for path, config in configs.items()}
    runs = [
        replace(run, record=run.record | {"config": _without(run.config, key)}, tuning=Tuning(key, value))
        for run, value in zip(runs, values.values(), strict=True)
    ]

    choosing: set[int] = set()
    chosen, notes = [], []
    for family in _by(runs, lambda run: repr((run.title, sorted(run.setting().items())))).values():
        tries = list(_by(family, lambda run: repr(values[run.path])).values())
        seeds = sorted({run.seed for run in family})
        first = seeds[: math.ceil(len(seeds) / 3)] if len(tries) > 1 else []
        chosen += (best := max(tries, key=lambda tried: _score(tried, first)))
        choosing.update(first)
        value, title = values[best[0].path], best[0].title
        if edge := _edge(value, [values[tried[0].path] for tried in tries]):
            notes.append(
                f"The best {key} of {title} is {value}, at the edge of those tried: try {edge} ones."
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


def _by(runs: Iterable[Run], key: Callable[[Run], _Key]) -> dict[_Key, list[Run]]:
    alike = defaultdict(list)
    for run in runs:
        alike[key(run)].append(run)
    return dict(alike)


def _backend_names(runs: list[Run]) -> dict[Run, str]:
    """Each run's title, with a hash where one title covers different code or options."""
    names: dict[Run, str] = {}
    for title, alike in _by(runs, lambda run: run.title).items():
        codes = [run.record["attention"] for run in alike]
        # A fingerprint that covers a whole file stands for the same code as the finer ones from that file.
        finer = {c["source"]: c["fingerprint"] for c in codes if c["source"] not in (None, c["fingerprint"])}
        hashes = {}
        for run, code in zip(alike, codes, strict=True):
            attention = run.config["attention"]
            function = short_name(attention.get("fn") or attention["name"])
            facts = [function, title_options(attention), finer.get(code["fingerprint"], code["fingerprint"])]
            hashes[run] = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:6]
        is_ambiguous = len(set(hashes.values())) > 1
        names |= {run: f"{title}@{hashes[run]}" if is_ambiguous else title for run in alike}
    return names


def _group_titles(runs: list[Run], unstarted: list[Run], names: dict[Run, str]) -> dict[Run, str]:
    """Each run's values of the settings in which the runs differ."""
    # Most callbacks only watch. They count as a setting where nothing else tells two runs apart.
    twins = _by(runs, lambda run: (names[run], run.seed, repr(sorted(run.setting().items())))).values()
    callbacks_count = any(differing_keys(*map(Run.callbacks, alike)) for alike in twins)
    settings = {
        run: run.setting() | (run.callbacks() if callbacks_count else {}) | {"kind": run.record["kind"]}
        for run in (*runs, *unstarted)
    }
    # A watched loop has none of the trainer's keys, so the kind alone names that difference.
    kinds = _by(runs, lambda run: run.record["kind"]).values()
    keys = {key for alike in kinds for key in differing_keys(*(settings[run] for run in alike))}
    keys |= {"kind"} if len(kinds) > 1 else set()
    return {run: ", ".join(f"{key}={settings[run].get(key)}" for key in sorted(keys)) for run in settings}


def _choose_baseline(arms: dict[str, list[Run]], asked: str | None) -> str | None:
    def rank(name: str) -> tuple[bool, int, str]:
        usual = (place for place, start in enumerate(_USUAL_BASELINES) if name.startswith(start))
        return not any(run.finished for run in arms[name]), next(usual, len(_USUAL_BASELINES)), name

    usable = [name for name, runs in arms.items() if not _has_crashed(runs)]
    if asked is None or asked in usable:
        return asked or min(usable, key=rank, default=None)
    crashed, unknown = (
        f"{asked} crashed, so nothing can be compared with it",
        f"No run has the backend {asked}",
    )
    raise RunError(f"{crashed if asked in arms else unknown}. Give --baseline one of: {', '.join(usable)}.")


def _has_crashed(arm: list[Run]) -> bool:
    return any(run.failed for run in arm) and not any(run.finished for run in arm)


def _unpaired(group: Group) -> list[Omission]:
    paired = {run for backend in group.arms for pair in group.pairs(backend) for run in pair}
    where, omissions = f" and {group.title}" if group.title else "", []
    for backend in group.arms:
        partner = "other backend" if backend == group.baseline else group.baseline
        omissions += [
            Omission(run.path, "unpaired", f"No {partner} finished with seed={seed}{where}.")
            for seed, run in group.finished(backend).items()
            if run not in paired
        ]
    return omissions


def _score(runs: list[Run], seeds: list[int]) -> tuple[int, float]:
    """How many of those seeds finished, and their mean top-1. So a value at which a run failed loses."""
    scores = {run.seed: run.final["val/top1"] for run in runs if run.seed in seeds and run.finished}
    return len(scores), fmean(scores.values()) if scores else 0.0


def _edge(best: Any, values: list[Any]) -> str | None:
    """The direction in which to search on, if the best value is the highest or lowest number tried."""
    if len(values) < 2 or not all(type(value) in (int, float) for value in values):
        return None
    return "higher" if best == max(values) else "lower" if best == min(values) else None


def _without(config: dict[str, Any], key: str) -> dict[str, Any]:
    section, _, rest = key.partition(".")
    if key in config or not isinstance(config.get(section), dict):
        return {name: value for name, value in config.items() if name != key}
    return config | {section: _without(config[section], rest)}
