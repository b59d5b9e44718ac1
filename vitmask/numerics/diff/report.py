"""The result of `diff_models`, and how it reads."""

import re
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from vitmask.targets import place_of

Kind = Literal[
    "error",
    "output",
    "gradient",
    "dropout",
    "setting",
    "randomness",
    "mixing",
    "missing",
    "extra",
    "frozen",
    "initialisation",
]
_WIDTH = 80
_SHOWN_OF_A_KIND = 6


@dataclass(frozen=True)
class Difference:
    """One way in which `mine` departs from `stock`."""

    kind: Kind
    finding: str
    cause: str = ""  # only where the evidence supports one
    module: str | None = None  # of `mine`, if the difference is in what a module does
    parameters: tuple[str, ...] = ()  # if it is in parameters; missing ones go by their name in `stock`


@dataclass(frozen=True)
class DiffReport:
    """Every difference between two models, earliest module first. `print(report)` explains them."""

    differences: tuple[Difference, ...]
    matching: str  # how the parameters were matched, in words
    matches: dict[str, tuple[str, ...]]  # each matched parameter of `mine`, and those of `stock` that it took
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return not self.differences

    @property
    def first(self) -> str | None:
        """The first module of `mine` that behaves otherwise, as `named_modules()` names it, or None."""
        return next((found.module for found in self.differences if found.module is not None), None)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.ok:
            lines = ["No difference: `mine` computes what `stock` does."]
        elif self.first is None:
            lines = ["`mine` differs from `stock` in its parameters."]
        else:
            lines = _wrapped(f"`mine` differs from `stock`, first in {place(self.first)}.")
        kinds = [found.kind for found in self.differences]
        for index, found in enumerate(self.differences):
            rank, count = kinds[:index].count(found.kind), kinds.count(found.kind)
            if rank < _SHOWN_OF_A_KIND:
                lines += ["", *_wrapped(found.finding, "- ")]
                lines += _wrapped(f"Likely cause: {found.cause}", "  ") if found.cause else []
            elif rank == _SHOWN_OF_A_KIND:
                lines += ["", f"- And {count - rank} more of that kind, in report.differences."]
        lines.append("")
        for paragraph in (self.matching, *self.notes):
            lines += _wrapped(paragraph)
        return "\n".join(lines)

    __repr__ = __str__


def described(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}{place_of(error)}: {first_line[:400]}"


def place(module: str) -> str:
    return module or "the model's own forward"


def pattern_of(name: str) -> str:
    """What the same parameter is called in every layer, such as `blocks.*.norm1.weight`."""
    return re.sub(r"(?<=[._])\d+(?=\.)|^\d+(?=\.)", "*", name, count=1)


def listed(names: Iterable[str], limit: int = 3) -> str:
    """Names in brief: `blocks.*.attn.{q,k,v}.weight (12 layers)`."""
    layers: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        layers.setdefault(pattern_of(name), []).append(name)
    siblings: dict[tuple[str, str, int], list[str]] = {}
    for pattern, same in layers.items():
        path, _, last = (pattern if len(same) > 1 else same[0]).rpartition(".")
        parent, dot, child = path.rpartition(".")
        siblings.setdefault((parent + dot, f".{last}" if path else last, len(same)), []).append(child)
    parts = [
        f"{start}{children[0] if len(children) == 1 else '{' + ','.join(children) + '}'}{end}"
        + (f" ({count} layers)" if count > 1 else "")
        for (start, end, count), children in siblings.items()
    ]
    return ", ".join(parts[:limit]) + (f" and {len(parts) - limit} more" if len(parts) > limit else "")


def _wrapped(text: str, bullet: str = "") -> list[str]:
    indent = " " * len(bullet)
    return textwrap.wrap(
        text, _WIDTH, initial_indent=bullet, subsequent_indent=indent, break_on_hyphens=False
    )
