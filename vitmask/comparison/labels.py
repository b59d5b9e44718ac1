"""What sets runs apart besides their seed, and the label that says so, as in `rope model.pos_embed=none`."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import starmap
from pathlib import Path
from typing import Any, TypeVar

from vitmask.comparison.runs import Run
from vitmask.runs.commands import written
from vitmask.runs.directory import relocated_config
from vitmask.settings.attention import backend_title, title_options
from vitmask.settings.keys import differing_keys, flatten
from vitmask.targets import short_name

Settings = dict[str, Any]  # by `section.key`
_Key = TypeVar("_Key", bound=Hashable)

_PATHS = {"data.root": ("training data", "validation data"), "model.weights": ("weights file",)}
_NEVER_A_CHANGE = ("attention.", "logger.", "sweep.", *_PATHS)
_CHOICES = ("experiment", "model", "data", "input", "augment", "optim", "trainer", "callbacks")


@dataclass(frozen=True)
class Identity:
    """What sets a run apart from the others. Runs with the same label are one arm."""

    attention: dict[str, Any]
    backend: str  # its title, with a suffix where one title covers different code
    names_backend: bool  # whether the backends differ
    settings: Settings  # of the keys in which the runs differ
    typed: Settings  # the same, with a choice such as `augment=standard` in place of the keys that it sets
    usual: Settings  # the value of each of those that goes without saying
    suffix: str = ""  # `@hash`, where runs with the same settings had other data, weights or model code

    def label(self, without: Container[str] = ()) -> str:
        kept = {key: value for key, value in self.attention.items() if f"attention.{key}" not in without}
        backend = self.backend if kept == self.attention else backend_title(kept)
        parts = [
            as_override(key, value)
            for key, value in self.typed.items()
            if key not in without and value != self.usual[key]
        ]
        return " ".join([backend] * (self.names_backend or not parts) + parts) + self.suffix

    def numbers(self) -> dict[str, float]:
        """Its settings and attention options that are numbers."""
        values = self.typed | flatten(title_options(self.attention), "attention.")
        return {key: value for key, value in values.items() if is_number(value)}

    def answers_to(self, text: str) -> bool:
        """Whether the text is its label, or some parts of it. A number may be written in any way."""
        own = " ".join([self.backend, self.label(), *starmap(as_override, self.settings.items())])
        return set(map(_normalised, text.split())) <= set(map(_normalised, own.split()))


def identify(runs: list[Run], unstarted: Sequence[Run] = ()) -> dict[Run, Identity]:
    """Each run's identity among runs of one kind. A job that never started has no say in which keys count."""
    backends = {run: run.title for run in unstarted} | _backend_names(runs)
    settings = {run: run.setting() for run in unstarted} | _settings(runs, backends)
    keys = differing_keys(*(settings[run] for run in runs))
    settings = {run: {key: own.get(key) for key in keys} for run, own in settings.items()}
    typed, names_backend = _shortened(_as_typed(runs, settings)), len(set(backends.values())) > 1
    if runs[0].is_evaluation:  # the attention usually follows the weights
        by_weights = runs_by(runs, lambda run: settings[run].get("model.weights")).values()
        names_backend = any(len({backends[run] for run in alike}) > 1 for alike in by_weights)
    usual = _usual({run: typed[run] for run in runs})
    found = {
        run: Identity(run.config["attention"], backends[run], names_backend, settings[run], typed[run], usual)
        for run in (*runs, *unstarted)
    }
    for alike in runs_by(runs, lambda run: found[run].label()).values():
        inputs = {run: run.inputs() for run in alike}
        unlike = [key for key in inputs[alike[0]] if len({own[key] for own in inputs.values()} - {None}) > 1]
        for run in alike if unlike else []:
            found[run] = replace(found[run], suffix=f"@{_digest([inputs[run][key] for key in unlike])}")
    return found


def runs_by(runs: Iterable[Run], key: Callable[[Run], _Key]) -> dict[_Key, list[Run]]:
    alike = defaultdict(list)
    for run in runs:
        alike[key(run)].append(run)
    return dict(alike)


def as_override(key: str, value: Any) -> str:
    return f"{key}={value if isinstance(value, str) else written(value)}"


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _backend_names(runs: list[Run]) -> dict[Run, str]:
    """Each run's title, with a hash or a version where one title covers different code or options."""
    names: dict[Run, str] = {}
    for title, alike in runs_by(runs, lambda run: run.title).items():
        codes = [run.record["attention"] for run in alike]
        # A fingerprint that covers a whole file stands for the same code as the finer ones from that file.
        finer = {c["source"]: c["fingerprint"] for c in codes if c["source"] not in (None, c["fingerprint"])}
        hashes = {}
        for run, code in zip(alike, codes, strict=True):
            attention = run.config["attention"]
            function = short_name(attention.get("fn") or attention["name"])
            facts = [function, title_options(attention), finer.get(code["fingerprint"], code["fingerprint"])]
            hashes[run] = _digest(facts)
        versions = {run: run.record["backend_version"] for run in alike}
        for run in alike:
            marks = [each[run] for each in (hashes, versions) if each[run] and len(set(each.values())) > 1]
            names[run] = "@".join([title, *marks])
    return names


def _settings(runs: list[Run], backends: dict[Run, str]) -> dict[Run, Settings]:
    """Each run's recipe, and any other key that alone tells two runs apart, such as `trainer.compile`."""
    settings = {run: run.setting() for run in runs}
    configs = {run: flatten(relocated_config(run.record, ".")) for run in runs}
    for key, inputs in _PATHS.items():  # two paths to the same content are no difference
        paths: dict[Hashable, Any] = {}
        for run in runs:
            content, path = tuple(map(run.inputs().get, inputs)), configs[run].get(key)
            settings[run][key] = paths.setdefault(content, path) if any(content) else path
    finished = (run for run in runs if run.finished)
    twins = runs_by(finished, lambda run: (backends[run], run.seed, _digest(settings[run]))).values()
    keys = {key for alike in twins for key in differing_keys(*(configs[run] for run in alike))}
    counted = [key for key in keys if not key.startswith(_NEVER_A_CHANGE)]
    return {run: settings[run] | {key: configs[run].get(key) for key in counted} for run in runs}


def _as_typed(runs: list[Run], settings: dict[Run, Settings]) -> dict[Run, Settings]:
    """The settings, in which a config group's choice stands for the keys that vary just as it does."""
    overrides = {run: run.overrides() for run in settings}
    typed_keys = {key for own in overrides.values() for key in own}

    def stand_for(group: str, own: dict[Run, Settings]) -> dict[Run, Settings]:
        by_choice = runs_by(runs, lambda run: overrides[run].get(group)).values()
        varying = {key for alike in by_choice for key in differing_keys(*(own[run] for run in alike))}
        keys = [key for key in own[runs[0]] if key not in varying | typed_keys]
        if not keys or len({_digest([own[run][key] for key in keys]) for run in runs}) < len(by_choice):
            return own
        rest = {run: {key: value for key, value in own[run].items() if key not in keys} for run in own}
        return {run: {group: overrides[run].get(group)} | rest[run] for run in own}

    for group in _CHOICES:
        settings = stand_for(group, settings)
    return settings


def _usual(settings: dict[Run, Settings]) -> Settings:
    """Each key's value in the runs that left it alone, if they agree. Otherwise, None."""
    usual: Settings = {}
    for key in next(iter(settings.values())):
        values = [own[key] for run, own in settings.items() if key not in run.overrides()]
        usual[key] = values[0] if values and values.count(values[0]) == len(values) else None
    return usual


def _shortened(settings: dict[Run, Settings]) -> dict[Run, Settings]:
    """The settings, with their paths taken from the folder that they all share."""
    for key in (*_PATHS, "from_run"):
        paths = {run: Path(str(own[key])) for run, own in settings.items() if own.get(key)}
        with suppress(ValueError):  # there are none, or only some are absolute
            shared = os.path.commonpath([path.parent for path in paths.values()])
            short = {run: str(path.relative_to(shared)) for run, path in paths.items()}
            settings = settings | {run: settings[run] | {key: path} for run, path in short.items()}
    return settings


def _normalised(word: str) -> tuple[str, float | str]:
    key, _, value = word.partition("=")
    with suppress(ValueError):
        return key, float(value)
    return key, value.lower() if value.lower() in ("true", "false") else value


def _digest(facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:6]
