"""What each arm costs in FLOPs, time and memory, and whether its speed may be set beside the others'."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean, median, stdev
from typing import Literal, NamedTuple

import numpy as np

from vitmask.comparison.runs import Run
from vitmask.comparison.verdicts import Comparison, Verdict

SpeedDoubt = Literal["devices", "load", "spread", "unrecorded"]

_SAME_LOAD = 0.1  # how far a row's share of the machine may be from the common one, relatively
_FEWEST_ROWS = 0.5  # of a run's, for it to count as measured under a load
_WIDEST_SPREAD = 1.25  # from an arm's slowest run to its fastest, which did the same work


class Spread(NamedTuple):
    """A figure's mean over an arm's runs, and its standard deviation if there are several."""

    mean: float
    deviation: float | None

    @classmethod
    def of(cls, values: Iterable[float]) -> "Spread | None":
        found = list(values)
        return cls(fmean(found), stdev(found) if len(found) > 1 else None) if found else None


@dataclass(frozen=True)
class Costs:
    """The costs of all arms. Each run's speed is the median of its rows in speed.jsonl."""

    speeds: dict[Run, float]  # in images per second
    doubt: SpeedDoubt | None  # why they may not be comparable

    @classmethod
    def of(cls, comparison: Comparison) -> "Costs":
        """The speeds under the load that most runs had, if every arm had it. Otherwise, under any load."""
        rows = {run: _speed_rows(run) for run in comparison.started_runs() if run.speed}
        arms = [timed for verdict in comparison.verdicts if (timed := rows.keys() & verdict.runs)]
        everything = {run: float(np.median(found[:, 0])) for run, found in rows.items()}
        if len({repr(run.record["devices"]) for run in rows}) > 1:
            return cls(everything, "devices")
        is_recorded = all(np.isfinite(found[:, 1]).any() for found in rows.values())
        speeds = _under_one_load(rows, arms) if is_recorded else everything
        by_arm = [[speeds[run] for run in arm if run in speeds] for arm in arms]
        if not all(by_arm):
            return cls(everything, "load")
        if any(max(own) > _WIDEST_SPREAD * min(own) for own in by_arm):  # as on a GPU that was shared
            return cls(everything, "spread")
        return cls(speeds, None if is_recorded else "unrecorded")

    @property
    def speeds_compare(self) -> bool | None:
        """Whether arms may be ranked by speed. None if their runs do not say what the load was."""
        return None if self.doubt == "unrecorded" else self.doubt is None

    def speed(self, verdict: Verdict) -> Spread | None:
        return Spread.of(self.speeds[run] for run in verdict.runs if run in self.speeds)


def flops(verdict: Verdict) -> int | None:
    """Of one image's forward pass. Seeds differ in it only if the model's work depends on the image."""
    counted = Spread.of(run.record["flops"] for run in verdict.runs if run.record["flops"])
    return counted and round(counted.mean)


def flop_unit(verdicts: Iterable[Verdict]) -> tuple[str, float]:
    """The name and size of the unit in which these arms' FLOPs read best."""
    return ("GFLOPs", 1e9) if any((flops(verdict) or 0) >= 1e9 for verdict in verdicts) else ("MFLOPs", 1e6)


def peak_memory(verdict: Verdict) -> float | None:
    """In MB."""
    return max(_logged(verdict, "speed/peak_memory_mb"), default=None)


def data_wait(verdict: Verdict) -> float | None:
    """The share of its time that it usually waited for a batch."""
    return median(shares) if (shares := _logged(verdict, "speed/data_wait_share")) else None


def _logged(verdict: Verdict, key: str) -> list[float]:
    return [row[key] for run in verdict.runs for row in run.speed if row.get(key) is not None]


def _speed_rows(run: Run) -> np.ndarray:
    """(rows, 2): the images per second, and the share of the machine, or NaN. Only the last size counts."""
    sizes = None if run.is_watched else run.config["augment"].get("sizes")
    first = run.record["steps"] * (1 - 1 / len(sizes)) if sizes else -1
    rows = [row for row in run.speed if row["step"] > first] or run.speed
    return np.array([(row["speed/images_per_second"], row.get("speed/machine_share")) for row in rows], float)


def _under_one_load(rows: dict[Run, np.ndarray], arms: list[set[Run]]) -> dict[Run, float]:
    """The speeds under the load that the most arms had, and of those, the most runs for the longest."""

    def under(share: float) -> dict[Run, np.ndarray]:
        near = {run: abs(found[:, 1] - share) <= _SAME_LOAD * share for run, found in rows.items()}
        return {run: is_near for run, is_near in near.items() if is_near.mean() >= _FEWEST_ROWS}

    def coverage(near: dict[Run, np.ndarray]) -> tuple[int, int, float]:
        return sum(bool(arm & near.keys()) for arm in arms), len(near), sum(map(np.mean, near.values()))

    best = max(map(under, 0.97 ** np.arange(200)), key=coverage)  # down to one core in 400
    return {run: float(np.median(rows[run][is_near, 0])) for run, is_near in best.items()}
