"""The table of results as CSV, Markdown and LaTeX. Users' labels stay text in each."""

import csv
import io
import re
from typing import Any

from vitmask.comparison.answers import answer_of
from vitmask.comparison.verdicts import Comparison, Verdict

_HEADINGS = ["Backend", "Answer", "Outcome", "Seeds", "Top-1, %", "Parameters", "Images/s", "Peak MB"]
_TEXT_COLUMNS = 3
_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after the \\ that ends a row, these two would be read as its options
    "*": "{*}",
    "±": r"$\pm$",
} | {character: f"\\{character}" for character in "&%$#_{}"}


def as_csv(comparison: Comparison) -> str:
    rows = [_numbers(verdict) for verdict in comparison.verdicts]
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]))
    writer.writeheader()
    writer.writerows({key: _not_a_formula(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


def as_markdown(comparison: Comparison) -> str:
    rule = ["---"] * _TEXT_COLUMNS + ["---:"] * (len(_HEADINGS) - _TEXT_COLUMNS)
    rows = [
        [re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", cell) for cell in _cells(verdict)]
        for verdict in comparison.verdicts
    ]
    return "".join(f"| {' | '.join(row)} |\n" for row in (_HEADINGS, rule, *rows))


def as_latex(comparison: Comparison) -> str:
    def line(cells: list[str]) -> str:
        return " & ".join(cell.translate(str.maketrans(_LATEX)) for cell in cells) + r" \\"

    columns = "l" * _TEXT_COLUMNS + "r" * (len(_HEADINGS) - _TEXT_COLUMNS)
    rows = [line(_cells(verdict)) for verdict in comparison.verdicts]
    lines = [
        r"% Needs \usepackage{booktabs}.",
        rf"\begin{{tabular}}{{{columns}}}",
        r"\toprule",
        line(_HEADINGS),
    ]
    return "\n".join([*lines, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""])


def _numbers(verdict: Verdict) -> dict[str, Any]:
    return {
        "backend": verdict.label,
        "group": verdict.group.title,
        "answer": answer_of(verdict),
        "outcome": verdict.outcome,
        "seeds": len(verdict.scores("val/top1")),
        "top1_mean": verdict.final("val/top1"),
        "top1_std": verdict.deviation("val/top1"),
        "top1_difference": verdict.top1 and verdict.top1.difference.mean,
        "val_loss_mean": verdict.final("val/loss"),
        "val_loss_std": verdict.deviation("val/loss"),
        "parameters": verdict.parameters,
        "images_per_second": verdict.speed("images_per_second"),
        "peak_memory_mb": verdict.speed("peak_memory_mb"),
    }


def _cells(verdict: Verdict) -> list[str]:
    row = _numbers(verdict)
    name = " ".join(f"{verdict.label} ({row['group']})".removesuffix(" ()").split())
    top1 = " ± ".join(f"{row[key]:.2f}" for key in ("top1_mean", "top1_std") if row[key] is not None)
    sizes = (row[key] for key in ("parameters", "images_per_second", "peak_memory_mb"))
    counts = ["" if size is None else f"{size:,.0f}" for size in sizes]
    return [name, row["answer"], row["outcome"], str(row["seeds"]), top1, *counts]


def _not_a_formula(value: Any) -> Any:
    """A spreadsheet would run text that starts so."""
    is_risky = isinstance(value, str) and value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_risky else value
