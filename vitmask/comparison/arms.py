"""Sorting runs into arms, and arms into groups that each have a baseline.

An arm is the runs that differ only by seed. All arms are one group, unless a setting is swept beside the
backend, or a number beside anything else. Then each of its values has a group.
"""

import re
from dataclasses import dataclass
from typing import Any

from vitmask.comparison.labels import Identity, as_override, identify, is_number, runs_by
from vitmask.comparison.runs import Omission, Run
from vitmask.errors import RunError
from vitmask.runs.commands import key_of
from vitmask.settings.keys import differing_keys

Pair = tuple[Run, Run]  # an arm's run, and the baseline's with the same seed

_USUAL_BASELINES = ("stock", "sdpa", "baseline", "masked_safe", "reference")
_SOURCES = ("data.root", "from_run", "callbacks.")  # no part of a recipe, but they decide what is learned
_ONLY_FOR_SCORING = ("data.sample_val_images", "data.val_split", "trainer.limit_val_batches")


@dataclass(frozen=True)
class Group:
    """Arms that are compared with one baseline, in pairs of runs that share a seed."""

    title: str  # the settings that set it apart; empty if it is the only group
    arms: dict[str, list[Run]]  # by label, the baseline first; one run for each seed
    baseline: str | None  # None if every arm crashed
    identities: dict[str, Identity]

    def finished(self, arm: str | None) -> dict[int, Run]:
        """An arm's finished runs, by seed."""
        return {run.seed: run for run in self.arms.get(arm or "", []) if run.finished}

    def pairs(self, arm: str) -> list[Pair]:
        """An arm's run and the baseline's, for each seed that both finished."""
        theirs = {} if arm == self.baseline else self.finished(self.baseline)
        return [(run, theirs[seed]) for seed, run in self.finished(arm).items() if seed in theirs]

    def changes(self, arm: str) -> list[str]:
        """The keys besides attention in which an arm differs from the baseline."""
        return differing_keys(self._settings(arm), self._settings(self.baseline or arm))

    def is_meant_to_differ(self, arm: str) -> bool:
        """Whether a change alters what it learns. Compiling it, say, should not."""
        runs = [self.arms[each][0] for each in (arm, self.baseline or arm)]
        recipe = {key for run in runs for key in run.setting()} | {
            run.tuning.key for run in runs if run.tuning
        }
        changes = set(self.changes(arm)).difference(_ONLY_FOR_SCORING)
        return any(key in recipe or key.startswith(_SOURCES) for key in changes)

    def _settings(self, arm: str) -> dict[str, Any]:
        tuning = self.arms[arm][0].tuning
        return self.identities[arm].settings | ({tuning.key: tuning.value} if tuning else {})


def group_runs(
    runs: list[Run], unstarted: list[Run], asked: str | None
) -> tuple[list[Group], list[Omission]]:
    """The groups, and the runs that are in no pair. `asked` is from `--baseline`."""
    kinds = runs_by(runs, lambda run: run.record["kind"])
    identities: dict[Run, Identity] = {}
    for kind, own in kinds.items():  # a watched loop has none of the trainer's keys
        identities |= identify(own, [run for run in unstarted if run.record["kind"] == kind])
    wanted = _asked_for(identities, asked) if asked else set()

    groups, omissions = [], [run.omission() for run in (*runs, *unstarted) if not run.finished]
    for kind in sorted(kinds):
        of_kind = {run: identity for run, identity in identities.items() if run.record["kind"] == kind}
        candidates = [run for run in of_kind if run in wanted] or list(of_kind)
        arms = runs_by(candidates, lambda run: identities[run].label())
        first = identities[arms[_choose_baseline(arms) or min(arms)][0]]
        shared = [
            key for key in _shared_keys(of_kind, first) if key not in map(key_of, (asked or "").split())
        ]
        for values, own in _split(of_kind, shared):
            title = ", ".join([f"kind={kind}"] * (len(kinds) > 1) + list(map(as_override, shared, values)))
            group, duplicates = _group(title, {run: identities[run] for run in own}, shared, first)
            groups.append(group)
            omissions += duplicates + (_unpaired(group) if len(group.arms) > 1 and kind != "eval" else [])
    return groups, omissions


def _asked_for(identities: dict[Run, Identity], asked: str) -> set[Run]:
    """The runs of the arms that `--baseline` names."""
    arms = runs_by(identities, lambda run: identities[run].label())
    named = [asked] if asked in arms else [arm for arm in arms if identities[arms[arm][0]].answers_to(asked)]
    usable = [arm for arm, runs in arms.items() if not _has_crashed(runs)]
    if not set(named) & set(usable):
        why = f"{asked} crashed, so nothing can be compared with it" if named else f"No arm is called {asked}"
        raise RunError(f"{why}. Give --baseline one of: {', '.join(usable)}.")
    return {run for arm in named for run in arms[arm]}


def _shared_keys(identities: dict[Run, Identity], baseline: Identity) -> list[str]:
    """The keys that the baseline has at every value, and some other arm at several.

    Beside the backend, any key may be one. Otherwise it is a number, or goes with the seed.
    """

    def values(key: str, runs: list[Run]) -> set[str]:
        return {as_override(key, identities[run].typed[key]) for run in runs}

    started = [run for run in identities if run.started]
    by_seed = runs_by(started, lambda run: run.seed).values()
    keys = [
        key
        for key in baseline.typed
        if baseline.names_backend
        or all(is_number(value := identities[run].typed[key]) or value is None for run in started)
        or all(len(values(key, runs)) == 1 for runs in by_seed)
    ]
    lines = runs_by(identities, lambda run: identities[run].label(keys))
    own = lines.pop(baseline.label(keys))
    return [
        key
        for key in keys
        if values(key, own) >= values(key, started)
        and any(len(values(key, runs)) > 1 for runs in lines.values())
    ]


def _split(identities: dict[Run, Identity], keys: list[str]) -> list[tuple[list[Any], list[Run]]]:
    """The runs at each value of the keys at which one started, from the lowest value up."""
    split = runs_by(
        identities, lambda run: tuple(as_override(key, identities[run].typed[key]) for key in keys)
    )
    found = [
        ([identities[own[0]].typed[key] for key in keys], own) for own in split.values() if own[0].started
    ]
    return sorted(found, key=lambda item: [(each if is_number(each) else 0, str(each)) for each in item[0]])


def _group(
    title: str, identities: dict[Run, Identity], shared: list[str], first: Identity
) -> tuple[Group, list[Omission]]:
    """The runs as a group, and those that a later run with the same seed replaces."""
    arms, duplicates = {}, []
    for label, runs in sorted(runs_by(identities, lambda run: identities[run].label(shared)).items()):
        by_seed: dict[int, Run] = {}
        started = [run for run in runs if run.started]
        for run in sorted(started, key=lambda run: (run.seed, run.finished, run.record["created"])):
            if (earlier := by_seed.get(run.seed)) and earlier.finished:
                duplicates.append(
                    Omission(earlier.path, "duplicate", f"{run.path} has the same arm and seed.")
                )
            by_seed[run.seed] = run
        arms[label] = list(by_seed.values()) or runs[:1]  # a job that never started still gets a row
    usual = first.label(shared)
    baseline = usual if usual in arms and not _has_crashed(arms[usual]) else _choose_baseline(arms)
    arms = dict(sorted(arms.items(), key=lambda item: item[0] != baseline))
    return Group(title, arms, baseline, {arm: identities[runs[0]] for arm, runs in arms.items()}), duplicates


def _choose_baseline(arms: dict[str, list[Run]]) -> str | None:
    """The arm with the most usual backend. Among those, the first of its sweep, the plainest, the oldest."""

    def rank(label: str) -> tuple[Any, ...]:
        runs = arms[label]
        backend = runs[0].title
        stem = re.split(r"[+@]", backend)[0]
        place = next(
            (n for n, usual in enumerate(_USUAL_BASELINES) if stem.startswith(usual)), len(_USUAL_BASELINES)
        )
        return (
            not any(run.finished for run in runs),
            (stem not in _USUAL_BASELINES, place, backend not in _USUAL_BASELINES),
            min(run.record["job"] for run in runs),
            backend,
            label.count("="),
            min(run.record["created"] for run in runs),
            label,
        )

    return min((label for label, runs in arms.items() if not _has_crashed(runs)), key=rank, default=None)


def _has_crashed(arm: list[Run]) -> bool:
    return any(run.failed for run in arm) and not any(run.finished for run in arm)


def _unpaired(group: Group) -> list[Omission]:
    paired = {run for arm in group.arms for pair in group.pairs(arm) for run in pair}
    where, omissions = f" and {group.title}" if group.title else "", []
    for arm in group.arms:
        partner = "other arm" if arm == group.baseline else group.baseline
        omissions += [
            Omission(run.path, "unpaired", f"No {partner} finished with seed={seed}{where}.")
            for seed, run in group.finished(arm).items()
            if run not in paired
        ]
    return omissions
