"""The result of `check_attention`, and how it reads."""

import textwrap
from dataclasses import dataclass
from enum import StrEnum


class Grade(StrEnum):
    """How one check ended."""

    PASS = "pass"
    WARN = "warn"
    FAIL = "fail"
    UNSUPPORTED = "not supported"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Finding:
    """One check's name and grade, with the error or the likely cause as `detail`."""

    name: str
    grade: Grade
    detail: str = ""


@dataclass(frozen=True)
class CheckReport:
    """Every check's finding. `report[name]` gives one, and `print(report)` a table."""

    backend: str
    device: str
    findings: tuple[Finding, ...]
    warnings_fail: bool = False
    hint: str = ""
    yardstick: str = "float64"  # what it was compared with

    def graded(self, grade: Grade) -> list[Finding]:
        return [finding for finding in self.findings if finding.grade == grade]

    @property
    def ok(self) -> bool:
        """Whether nothing failed, and under `strict=True` nothing warned either."""
        return self.strict if self.warnings_fail else not self.graded(Grade.FAIL)

    @property
    def strict(self) -> bool:
        """Whether nothing failed and nothing warned."""
        return not self.graded(Grade.FAIL) and not self.graded(Grade.WARN)

    def __bool__(self) -> bool:
        return self.ok

    def __getitem__(self, name: str) -> Finding:
        return {finding.name: finding for finding in self.findings}[name]

    def table(self, width: int = 110) -> str:
        name_width = max(len(finding.name) for finding in self.findings)
        lines = [f"{self.backend} against {self.yardstick}, on {self.device}", ""]
        for finding in self.findings:
            start = f"  {finding.grade:<13}  {finding.name:<{name_width}}  "
            details = textwrap.wrap(finding.detail, max(width - len(start), 30)) or [""]
            lines += [(start + details[0]).rstrip(), *(" " * len(start) + line for line in details[1:])]
        counts = ", ".join(f"{len(found)} {grade}" for grade in Grade if (found := self.graded(grade)))
        lines += ["", f"{'OK' if self.ok else 'NOT OK'}: {counts}.", *textwrap.wrap(self.hint, width)]
        return "\n".join(lines)

    __str__ = __repr__ = table
