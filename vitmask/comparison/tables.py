"""The verdicts as tables: in the terminal, CSV, Markdown and LaTeX. Users' labels stay text in each."""

import csv
import io
import re
import textwrap
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from vitmask.comparison.answers import answer_of, explain_method, explain_outcome, summary_of
from vitmask.comparison.statistics import MAX_SEEDS, Difference
from vitmask.comparison.verdicts import Comparison, Verdict
from vitmask.terminal import console, printable, say

TONES = dict.fromkeys(("luck", "rounding", "equivalent", "better"), "green")
TONES |= dict.fromkeys(("bug", "different", "non-finite", "worse"), "red") | {"precision": "yellow"}
_WIDTH = 80
_INDENT = " " * 12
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


def row_of(verdict: Verdict) -> dict[str, str]:
    """A verdict's cells by column, as the terminal, the report and W&B show them."""
    top1 = verdict.mean("val/top1")
    return {
        "backend": verdict.label,
        "numerics": verdict.evidence.verdict,
        "outcome": verdict.outcome,
        "top-1": "" if top1 is None else f"{top1:.2f}",
        "difference": _with_interval(verdict.top1.difference if verdict.top1 else None, digits=2),
        "in val loss": _with_interval(verdict.val_loss, digits=3),
        "seeds": str(len(verdict.seeds)),
    }


def print_verdicts(comparison: Comparison) -> None:
    """Print the answers, then the figures behind them, and then what is still open or was left out."""
    width = min(console.width, _WIDTH)

    def paragraph(text: str, style: str | None = None, indent: str = "") -> None:
        say(
            textwrap.fill(
                text, width, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
            ),
            style,
        )

    for group in comparison.groups:
        say("")
        if group.title:
            paragraph(group.title, "bold underline")
        for verdict in comparison.within(group):
            answer = answer_of(verdict)
            word = Text(answer.ljust(len(_INDENT)), f"bold {TONES.get(answer, '')}")
            console.print(word + Text(printable(verdict.backend), "bold not dim default"), width=width)
            paragraph(summary_of(verdict), indent=_INDENT)
        say("")
        console.print(_terminal_table(comparison.within(group)), width=width)
    say("")
    for verdict in comparison.verdicts:
        if verdict.outcome == "inconclusive" and verdict.pairs and not verdict.can_settle:
            paragraph(f"{verdict.name}: {explain_outcome(verdict, comparison.margin)}")
    still_open = [verdict for verdict in comparison.verdicts if verdict.can_settle]
    if any(len(verdict.pairs) == 1 for verdict in still_open):
        paragraph("One seed is enough for an answer. An outcome takes three or more.")
    elif needed := max((verdict.seeds_needed or 0 for verdict in still_open), default=0):
        how = "" if still_open[0].runs[0].is_watched else " sweep.max_seeds adds them."
        about = "over" if needed == MAX_SEEDS else "about"
        paragraph(f"To settle every outcome would take {about} {needed:,} seeds in all.{how}")
    paragraph(explain_method(comparison))
    for note in comparison.notes:
        paragraph(note, "yellow")
    for omission in comparison.omissions:
        paragraph(f"Left out ({omission.kind}):", "yellow")
        say(f"  {omission.path}")
        paragraph(omission.reason.partition("\n")[0], indent="  ")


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
    columns = "l" * _TEXT_COLUMNS + "r" * (len(_HEADINGS) - _TEXT_COLUMNS)
    headings, *rows = (
        " & ".join(cell.translate(str.maketrans(_LATEX)) for cell in cells) + r" \\"
        for cells in (_HEADINGS, *map(_cells, comparison.verdicts))
    )
    opening = [r"% Needs \usepackage{booktabs}.", rf"\begin{{tabular}}{{{columns}}}", r"\toprule"]
    return "\n".join([*opening, headings, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""])


def _terminal_table(verdicts: list[Verdict]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    columns = [column for column in row_of(verdicts[0]) if column != "in val loss"]
    for column in columns:
        table.add_column(column, overflow="fold", no_wrap=column != "backend")
    for row in map(row_of, verdicts):
        name, *cells = (row[column] for column in columns)
        table.add_row(Text(printable(name)), *(Text(cell, TONES.get(cell, "")) for cell in cells))
    return table


def _with_interval(difference: Difference | None, digits: int) -> str:
    if difference is None:
        return ""
    half = "" if difference.high is None else f" ±{difference.high - difference.mean:.{digits}f}"
    return f"{difference.mean:+z.{digits}f}{half}"


def _numbers(verdict: Verdict) -> dict[str, Any]:
    return {
        "backend": verdict.label,
        "group": verdict.group.title,
        "answer": answer_of(verdict),
        "outcome": verdict.outcome,
        "seeds": len(verdict.scores("val/top1")),
        "top1_mean": verdict.mean("val/top1"),
        "top1_std": verdict.deviation("val/top1"),
        "top1_difference": verdict.top1 and verdict.top1.difference.mean,
        "val_loss_mean": verdict.mean("val/loss"),
        "val_loss_std": verdict.deviation("val/loss"),
        "parameters": verdict.runs[0].record["parameters"],
        "images_per_second": verdict.speed("images_per_second"),
        "peak_memory_mb": verdict.speed("peak_memory_mb"),
    }


def _cells(verdict: Verdict) -> list[str]:
    """A row under _HEADINGS."""
    row = _numbers(verdict)
    name = " ".join(f"{verdict.label} ({row['group']})".removesuffix(" ()").split())
    top1 = " ± ".join(f"{row[key]:.2f}" for key in ("top1_mean", "top1_std") if row[key] is not None)
    sizes = (row[key] for key in ("parameters", "images_per_second", "peak_memory_mb"))
    counts = ["" if size is None else f"{size:,.0f}" for size in sizes]
    return [name, row["answer"], row["outcome"], str(row["seeds"]), top1, *counts]


def _not_a_formula(value: Any) -> Any:
    """The value, with a quote before text that a spreadsheet would run as a formula."""
    is_risky = isinstance(value, str) and value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_risky else value
