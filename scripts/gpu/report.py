"""The results as one JSON file, which is rewritten after every step, and as a Markdown table."""

import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from gpu.steps import STATUSES, Result, Row
from vitmask.atomic import atomic_write

FORMAT_VERSION = 1
_BAD = STATUSES[STATUSES.index("FAIL") :]


class Report:
    def __init__(self, path: Path, machine: dict[str, str]) -> None:
        self.path, self.machine = path, machine
        self.results: list[Result] = []
        self.seconds: int | None = None  # until every step has had its turn

    @property
    def rows(self) -> list[Row]:
        """By the names of their steps, whichever ended first."""
        return [row for result in sorted(self.results, key=lambda result: result.step) for row in result.rows]

    @property
    def ok(self) -> bool:
        return self.seconds is not None and not any(row.status in _BAD for row in self.rows)

    def add(self, result: Result) -> None:
        self.results.append(result)
        self.save()

    def finish(self, seconds: float) -> None:
        self.seconds = round(seconds)
        self.save()

    def save(self) -> None:
        head = {
            "format_version": FORMAT_VERSION,
            "ok": self.ok,
            "seconds": self.seconds,
            "machine": self.machine,
        }
        content = head | {"steps": [asdict(result) for result in self.results]}
        strict = json.loads(json.dumps(content), parse_constant=str)  # JSON has no NaN
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(self.path) as file:
            file.write(json.dumps(strict, indent=1).encode())

    def table(self) -> str:
        counts = Counter(row.status for row in self.rows)
        summary = ", ".join(f"{counts[status]} {status}" for status in reversed(STATUSES) if counts[status])
        ending = "interrupted" if self.seconds is None else f"in {self.seconds} s"
        width = max((len(row.name) for row in self.rows), default=4)
        rows = sorted(self.rows, key=lambda row: row.status not in _BAD)
        return "\n".join(
            [
                f"{'OK' if self.ok else 'NOT OK'}: {summary or 'nothing ran'}; {ending}.",
                "",
                ", ".join(f"{name} {value}" for name, value in self.machine.items()),
                "",
                f"| {'Step':{width}} | Result  | Detail |",
                f"|{'-' * (width + 2)}|---------|--------|",
                *(f"| {row.name:{width}} | {row.status:7} | {_cell(row.detail)} |" for row in rows),
            ]
        )


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", r"\|").replace("<", r"\<")
