"""Sort runs into groups that differ only in attention and seed, and pair them within each."""

import hashlib
import json
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from vitmask.comparison.runs import Omission, Run
from vitmask.errors import RunError
from vitmask.settings.attention import title_options
from vitmask.settings.keys import differing_keys, flatten
from vitmask.targets import short_name

_USUAL_BASELINES = ("sdpa", "stock", "baseline", "masked_safe", "reference")


@dataclass(frozen=True)
class Group:
    """Runs that differ only in attention and seed."""

    title: str  # the settings that set it apart; empty if it is the only group
    runs: dict[str, list[Run]]  # by backend, the baseline first; one run for each seed
    baseline: str | None  # None if every backend crashed

    def finished(self, backend: str | None) -> dict[int, Run]:
        return {run.seed: run for run in self.runs.get(backend or "", []) if run.finished}

    def pairs(self, backend: str) -> list[tuple[Run, Run]]:
        """Its run and the baseline's, for each seed that both finished."""
        theirs = self.finished(self.baseline) if self.baseline not in (None, backend) else {}
        return [(run, theirs[seed]) for seed, run in self.finished(backend).items() if seed in theirs]


def group_runs(
    runs: list[Run], unstarted: list[Run], asked: str | None
) -> tuple[str | None, list[Group], list[Omission]]:
    """The baseline's name, the groups, and the runs that will be in no pair."""
    names = _backend_names(runs)
    baseline = _choose_baseline(_by_backend(names | {run: run.title for run in unstarted}), asked)
    settings = {run: run.setting() for run in runs}
    # Most callbacks only watch. They count as a setting where nothing else tells two runs apart.
    callbacks = defaultdict(list)
    for run in runs:
        callbacks[names[run], run.seed, repr(sorted(settings[run].items()))].append(run.callbacks())
    if any(differing_keys(*alike) for alike in callbacks.values()):
        settings = {run: setting | run.callbacks() for run, setting in settings.items()}
    keys = differing_keys(*settings.values())
    by_title: dict[str, dict[str, dict[int, Run]]] = defaultdict(lambda: defaultdict(dict))
    omissions = [run.omission() for run in (*runs, *unstarted) if not run.finished]
    # Where a seed ran twice, the latest finished run counts.
    for run in sorted(runs, key=lambda run: (run.seed, run.finished, run.record.get("created", ""))):
        by_seed = by_title[_title(settings[run], keys)][names[run]]
        if (earlier := by_seed.get(run.seed)) and earlier.finished:
            omissions.append(
                Omission(earlier.path, "duplicate", f"{run.path} has the same backend and seed.")
            )
        by_seed[run.seed] = run
    if len(set(names.values())) > 1 and all(len(backends) == 1 for backends in by_title.values()):
        lines = [f"  {', '.join(backends)}: {title}" for title, backends in sorted(by_title.items())]
        advice = "Train them with the same settings, or let each have its best value with --best-of KEY."
        raise RunError("\n".join(["These runs differ in more than attention and seed:", *lines, advice]))
    for run in unstarted:  # it has a row too, where its backend would otherwise be missing
        title = _title(flatten(run.record["config"]), keys)
        if title in by_title and run.title not in by_title[title]:
            by_title[title][run.title][0] = run

    groups = []
    for title, backends in sorted(by_title.items()):
        its_runs = {name: list(by_seed.values()) for name, by_seed in sorted(backends.items())}
        has_crashed = baseline in its_runs and not _is_usable(its_runs[baseline])
        own = _choose_baseline(its_runs, None) if has_crashed else baseline
        groups.append(Group(title, dict(sorted(its_runs.items(), key=lambda item: item[0] != own)), own))
    if len(set(names.values())) > 1:
        omissions += [omission for group in groups for omission in _unpaired(group)]
    return baseline, groups, omissions


def _title(setting: dict[str, Any], keys: list[str]) -> str:
    return ", ".join(f"{key}={setting.get(key)}" for key in keys)


def _by_backend(names: dict[Run, str]) -> dict[str, list[Run]]:
    return {name: [run for run in names if names[run] == name] for name in dict.fromkeys(names.values())}


def _backend_names(runs: list[Run]) -> dict[Run, str]:
    """Titles, told apart by a hash where one title covers different code or settings."""

    code = {run: run.record["attention"] for run in runs}
    finer = {
        (c["source"], run.title): c["fingerprint"]
        for run, c in code.items()
        if c["source"] not in (None, c["fingerprint"])
    }

    def identity(run: Run) -> str:
        fingerprint = finer.get((code[run]["fingerprint"], run.title), code[run]["fingerprint"])
        function = short_name(run.attention.get("fn") or run.attention["name"])
        facts = [function, title_options(run.attention), fingerprint]
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:6]

    identities = defaultdict(set)
    for run in runs:
        identities[run.title].add(identity(run))
    return {
        run: run.title if len(identities[run.title]) == 1 else f"{run.title}@{identity(run)}" for run in runs
    }


def _choose_baseline(backends: dict[str, list[Run]], asked: str | None) -> str | None:
    usable = [name for name, runs in backends.items() if _is_usable(runs)]
    if asked is None:

        def rank(name: str) -> tuple[bool, int]:
            usual = (place for place, start in enumerate(_USUAL_BASELINES) if name.startswith(start))
            return not any(run.finished for run in backends[name]), next(usual, len(_USUAL_BASELINES))

        return min(sorted(usable), key=rank, default=None)
    if asked not in usable:
        why = (
            f"{asked} crashed, so nothing can be compared with it"
            if asked in backends
            else f"No run has the backend {asked}"
        )
        raise RunError(f"{why}. Give --baseline one of: {', '.join(usable)}.")
    return asked


def _is_usable(runs: list[Run]) -> bool:
    return any(run.finished for run in runs) or not any(run.failed for run in runs)


def _unpaired(group: Group) -> list[Omission]:
    baseline = group.baseline
    paired = {run for backend in group.runs for pair in group.pairs(backend) for run in pair}
    where = f" and {group.title}" if group.title else ""
    return [
        Omission(
            run.path,
            "unpaired",
            f"No {'other backend' if backend == baseline else baseline} finished with seed={seed}{where}.",
        )
        for backend in group.runs
        for seed, run in group.finished(backend).items()
        if run not in paired
    ]
