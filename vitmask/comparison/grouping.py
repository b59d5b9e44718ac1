"""Sort runs into groups that differ only in attention and seed, and pair them within each."""

import hashlib
import json
from collections import defaultdict
from dataclasses import dataclass

from vitmask.comparison.runs import Omission, Run
from vitmask.errors import RunError
from vitmask.settings.attention import title_options
from vitmask.settings.keys import differing_keys
from vitmask.targets import short_name


@dataclass(frozen=True)
class Group:
    """Runs that differ only in attention and seed."""

    title: str  # the settings that set it apart; empty if it is the only group
    runs: dict[str, list[Run]]  # by backend, the baseline first; one run for each seed

    def finished(self, backend: str) -> dict[int, Run]:
        return {run.seed: run for run in self.runs.get(backend, []) if run.finished}

    def pairs(self, backend: str, baseline: str) -> list[tuple[Run, Run]]:
        theirs = self.finished(baseline) if backend != baseline else {}
        return [(run, theirs[seed]) for seed, run in self.finished(backend).items() if seed in theirs]


def group_runs(runs: list[Run], baseline: str | None) -> tuple[str, list[Group], list[Omission]]:
    """The baseline's name, the groups, and the runs that will be in no pair."""
    names = _backend_names(runs)
    baseline = _choose_baseline(list(dict.fromkeys(names.values())), baseline)
    settings = {run: run.setting() for run in runs}
    # Most callbacks only watch. They count as a setting where nothing else tells two runs apart.
    callbacks = defaultdict(list)
    for run in runs:
        callbacks[names[run], run.seed, repr(sorted(settings[run].items()))].append(run.callbacks())
    if any(differing_keys(*alike) for alike in callbacks.values()):
        settings = {run: setting | run.callbacks() for run, setting in settings.items()}
    keys = differing_keys(*settings.values())
    by_title: dict[str, dict[str, dict[int, Run]]] = defaultdict(lambda: defaultdict(dict))
    omissions = [run.omission() for run in runs if not run.finished]
    # Where a seed ran twice, the latest finished run counts.
    for run in sorted(runs, key=lambda run: (run.seed, run.finished, run.record.get("created", ""))):
        by_seed = by_title[", ".join(f"{key}={settings[run].get(key)}" for key in keys)][names[run]]
        if (earlier := by_seed.get(run.seed)) and earlier.finished:
            omissions.append(
                Omission(earlier.path, "duplicate", f"{run.path} has the same backend and seed.")
            )
        by_seed[run.seed] = run

    groups = [
        Group(
            title,
            {
                name: list(backends[name].values())
                for name in sorted(backends, key=lambda n: (n != baseline, n))
            },
        )
        for title, backends in sorted(by_title.items())
    ]
    if len(set(names.values())) > 1 and all(len(group.runs) == 1 for group in groups):
        lines = [f"  {', '.join(group.runs)}: {group.title}" for group in groups]
        raise RunError(
            "\n".join(
                [
                    "These runs differ in more than attention and seed:",
                    *lines,
                    "Train them with the same settings.",
                ]
            )
        )
    if len(set(names.values())) > 1:
        omissions += [omission for group in groups for omission in _unpaired(group, baseline)]
    return baseline, groups, omissions


def _backend_names(runs: list[Run]) -> dict[Run, str]:
    """Titles, told apart by a hash where one title covers different code or settings."""

    # Runs of vitmask 0.1 have only the whole file's digest. A newer run of that file gives the rest.
    code = {run: run.record.get("attention", {}) for run in runs}
    newer = {
        (found["source"], run.title): found["fingerprint"]
        for run, found in code.items()
        if found.get("fingerprint")
    }

    def identity(run: Run) -> str:
        source = code[run].get("source")
        fingerprint = code[run].get("fingerprint") or newer.get((source, run.title), source)
        function = short_name(run.attention.get("fn") or run.attention["name"])
        # A function may take `variant` or `reference` as an option of its own, as all did in vitmask 0.1.
        taken = {"variant", "reference"} & set(code[run].get("options", run.attention))
        own = {key: run.attention[key] for key in taken if run.attention[key] is not None}
        facts = [function, title_options(run.attention) | own, fingerprint]
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:6]

    identities = defaultdict(set)
    for run in runs:
        identities[run.title].add(identity(run))
    return {
        run: run.title if len(identities[run.title]) == 1 else f"{run.title}@{identity(run)}" for run in runs
    }


def _choose_baseline(names: list[str], asked: str | None) -> str:
    if asked is None:
        preferred = [
            name
            for start in ("sdpa", "masked_safe", "reference")
            for name in sorted(names)
            if name.startswith(start)
        ]
        return (preferred or names)[0]
    if asked not in names:
        raise RunError(f"No run has the backend {asked}. Give --baseline one of: {', '.join(names)}.")
    return asked


def _unpaired(group: Group, baseline: str) -> list[Omission]:
    paired = {run for backend in group.runs for pair in group.pairs(backend, baseline) for run in pair}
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
