"""The verdicts as tables: in the terminal, CSV, Markdown and LaTeX. Users' labels stay text in each."""

import csv
import io
import re
import textwrap
from typing import Any, NamedTuple

from rich import box
from rich.table import Table
from rich.text import Text

from vitmask.comparison import costs
from vitmask.comparison.answers import explain_method, summary_of
from vitmask.comparison.costs import Costs, Spread
from vitmask.comparison.statistics import MAX_SEEDS, Difference
from vitmask.comparison.verdicts import Comparison, Verdict
from vitmask.terminal import console, printable, say

TONES = dict.fromkeys(("luck", "rounding", "equivalent", "better"), "green")
TONES |= dict.fromkeys(("bug", "different", "non-finite", "worse"), "red") | {"precision": "yellow"}
_MINUS = "\N{MINUS SIGN}"
_WIDTH = 80
_INDENT = " " * 12
_COPIES = "Copies are validation images that were trained on too, which flatters top-1."
_SPEED_DOUBTS = {
    "devices": "the runs had different devices or threads",
    "load": "the runs shared the machine with different loads",
    "spread": "runs that did the same work differ too much",
    "unrecorded": "some runs did not record the machine's load",
}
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
    _MINUS: "$-$",
    "†": r"$\dagger$",
} | {character: f"\\{character}" for character in "&%$#_{}"}


class Results(NamedTuple):
    """The table that a paper prints."""

    columns: dict[str, list[str]]  # the cells under each heading
    words: int  # so many columns hold words, and the rest numbers
    footnotes: list[str]

    @property
    def rows(self) -> list[tuple[str, ...]]:
        return list(zip(*self.columns.values(), strict=True))


def results_of(comparison: Comparison, cost: Costs) -> Results:
    """A row for each arm, less the columns that none has a value in."""
    verdicts, (unit, size) = comparison.verdicts, costs.flop_unit(comparison.verdicts)
    is_trained, speed = not comparison.is_of_evaluations, "Images/s" + " †" * bool(cost.doubt)
    labels = [" ".join(verdict.label.split()) for verdict in verdicts]
    words = {
        **({"Arm": labels} if is_trained else _under_its_key("Arm", labels)),
        **_under_its_key("Setting", [" ".join(verdict.group.title.split()) for verdict in verdicts]),
        "Answer": [verdict.answer for verdict in verdicts if is_trained],
        "Outcome": [verdict.outcome for verdict in verdicts if is_trained],
    }
    numbers = {
        "Seeds": [str(len(verdict.scores("val/top1"))) for verdict in verdicts if is_trained],
        "Top-1, %": [_with_deviation(_score(verdict, "top1"), ".2f") for verdict in verdicts],
        "Copies": [_number(verdict.copies or None, ",.0f") for verdict in verdicts],
        "Difference": [
            typeset(verdict.top1.difference) if verdict.top1 and is_trained else "" for verdict in verdicts
        ],
        "Top-5, %": [
            _with_deviation(_score(verdict, "top5"), ".2f") for verdict in verdicts if not is_trained
        ],
        "Loss": [_with_deviation(_score(verdict, "loss"), ".4f") for verdict in verdicts if not is_trained],
        "Parameters": [_number(verdict.runs[0].record["parameters"], ",.0f") for verdict in verdicts],
        unit: [_number(costs.flops(verdict), ",.2f", size) for verdict in verdicts],
        speed: [_with_deviation(cost.speed(verdict), ",.0f") for verdict in verdicts],
        "Peak MB": [_number(costs.peak_memory(verdict), ",.0f") for verdict in verdicts],
    }
    columns = {heading: cells for heading, cells in (words | numbers).items() if any(cells)}
    footnotes = [_COPIES] * ("Copies" in columns)
    if cost.doubt and speed in columns:
        footnotes.append(f"† Do not rank by it: {_SPEED_DOUBTS[cost.doubt]}.")
    return Results(columns, len(words.keys() & columns), footnotes)


def row_of(verdict: Verdict) -> dict[str, str]:
    """A verdict's cells by column, as the terminal, the report and W&B show them."""
    top1 = verdict.mean("val/top1")
    return {
        "arm": verdict.label,
        "numerics": verdict.evidence.verdict,
        "outcome": verdict.outcome,
        "top-1": "" if top1 is None else f"{top1:.2f}",
        "difference": _with_interval(verdict.top1.difference if verdict.top1 else None, digits=2),
        "in val loss": _with_interval(verdict.val_loss, digits=3),
        "seeds": str(len(verdict.seeds)),
    }


def print_comparison(comparison: Comparison) -> None:
    """Print the answers or the evaluations' scores, and then what was noted or left out."""
    if comparison.is_of_evaluations:
        results = results_of(comparison, Costs.of(comparison))
        say("")
        _print_table(
            {heading: cells for heading, cells in results.columns.items() if heading != "Parameters"},
            results.words,
        )
        say("")
    else:
        _print_verdicts(comparison)
    for note in comparison.notes:
        _paragraph(note, "yellow")
    for omission in comparison.omissions:
        _paragraph(f"Left out ({omission.kind}):", "yellow")
        say(f"  {omission.path}")
        _paragraph(omission.reason.partition("\n")[0], indent="  ")


def as_csv(comparison: Comparison, cost: Costs) -> str:
    rows = [_unrounded(verdict, cost) for verdict in comparison.verdicts]
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]))
    writer.writeheader()
    writer.writerows({key: _not_a_formula(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


def as_markdown(results: Results) -> str:
    rule = ["---"] * results.words + ["---:"] * (len(results.columns) - results.words)
    headings, *rows = [
        [re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", cell) for cell in row]
        for row in (results.columns, *results.rows)
    ]
    table = "".join(f"| {' | '.join(row)} |\n" for row in (headings, rule, *rows))
    return table + "".join(f"\n{footnote}\n" for footnote in results.footnotes)


def as_latex(results: Results) -> str:
    escapes, count = str.maketrans(_LATEX), len(results.columns)
    headings, *rows = (
        " & ".join(cell.translate(escapes) for cell in cells) + r" \\"
        for cells in (results.columns, *results.rows)
    )
    footnotes = [
        rf"\multicolumn{{{count}}}{{l}}{{{text.translate(escapes)}}} \\" for text in results.footnotes
    ]
    alignment = "l" * results.words + "r" * (count - results.words)
    opening = [
        r"% Needs \usepackage{booktabs}.",
        r"\begingroup\footnotesize\setlength{\tabcolsep}{3pt}%",  # so that it fits a page
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
    ]
    closing = [r"\bottomrule", *footnotes, r"\end{tabular}\endgroup", ""]
    return "\n".join([*opening, headings, r"\midrule", *rows, *closing])


def typeset(difference: Difference) -> str:
    """A difference in top-1 with its interval, as a paper prints it."""
    return _with_interval(difference, 2).replace("-", _MINUS).replace("±", "± ")


def _with_interval(difference: Difference | None, digits: int) -> str:
    if difference is None:
        return ""
    half = "" if difference.high is None else f" ±{difference.high - difference.mean:.{digits}f}"
    return f"{difference.mean:+z.{digits}f}{half}"


def _print_verdicts(comparison: Comparison) -> None:
    """The answers, then the figures behind them, and then what is still open."""
    unit, size = costs.flop_unit(comparison.verdicts)
    for group in comparison.groups:
        say("")
        if group.title:
            _paragraph(group.title, "bold underline")
        for verdict in (verdicts := comparison.within(group)):
            answer = verdict.answer
            word = Text(answer.ljust(len(_INDENT)), f"bold {TONES.get(answer, '')}")
            console.print(word + Text(printable(verdict.arm), "bold not dim default"), width=_width())
            _paragraph(summary_of(verdict), indent=_INDENT)
        say("")
        rows = list(map(row_of, verdicts))
        columns = {heading: [row[heading] for row in rows] for heading in rows[0] if heading != "in val loss"}
        if len(set(map(costs.flops, comparison.verdicts)) - {None}) > 1:
            columns[unit] = [_number(costs.flops(verdict), ",.2f", size) for verdict in verdicts]
        if any(verdict.copies for verdict in verdicts):
            columns["copies"] = [f"{verdict.copies:,}" for verdict in verdicts]
        _print_table(columns, 1)
    say("")
    still_open = [verdict for verdict in comparison.verdicts if verdict.can_settle]
    if any(len(verdict.pairs) == 1 for verdict in still_open):
        _paragraph("One seed is enough for an answer. An outcome takes three or more.")
    elif needed := max((verdict.seeds_needed or 0 for verdict in still_open), default=0):
        how = " sweep.max_seeds adds them." * still_open[0].sweep_adds_seeds
        about = "over" if needed == MAX_SEEDS else "about"
        _paragraph(f"To settle every outcome would take {about} {needed:,} seeds in all.{how}")
    _paragraph(explain_method(comparison))


def _print_table(columns: dict[str, list[str]], folding: int) -> None:
    """Only the first `folding` columns give way to a narrow terminal."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for place, heading in enumerate(columns):
        table.add_column(Text(printable(heading)), overflow="fold", no_wrap=place >= folding)
    for name, *cells in zip(*columns.values(), strict=True):
        table.add_row(Text(printable(name)), *(Text(printable(cell), TONES.get(cell, "")) for cell in cells))
    console.print(table, width=_width())


def _paragraph(text: str, style: str | None = None, indent: str = "") -> None:
    indents: Any = {"initial_indent": indent, "subsequent_indent": indent}
    say(textwrap.fill(text, _width(), **indents, break_on_hyphens=False), style)


def _width() -> int:
    return min(console.width, _WIDTH)


def _under_its_key(heading: str, cells: list[str]) -> dict[str, list[str]]:
    """A column. If each cell gives a value of one and the same key, that key is its heading."""
    key = cells[0].partition("=")[0]
    if key and all(cell.startswith(f"{key}=") and cell.count("=") == 1 for cell in cells):
        return {key: [cell.partition("=")[2] for cell in cells]}
    return {heading: cells}


def _score(verdict: Verdict, metric: str) -> Spread | None:
    return Spread.of(verdict.scores(f"val/{metric}"))


def _with_deviation(spread: Spread | None, style: str) -> str:
    return " ± ".join(format(value, style) for value in spread or () if value is not None)


def _number(value: float | None, style: str, unit: float = 1) -> str:
    return "" if value is None else format(value / unit, style)


def _unrounded(verdict: Verdict, cost: Costs) -> dict[str, Any]:
    top1, loss, speed = (
        spread or (None, None)
        for spread in (_score(verdict, "top1"), _score(verdict, "loss"), cost.speed(verdict))
    )
    return {
        "backend": verdict.label,
        "group": verdict.group.title,
        "answer": verdict.answer,
        "outcome": verdict.outcome,
        "seeds": len(verdict.scores("val/top1")),
        "top1_mean": top1[0],
        "top1_std": top1[1],
        "top1_difference": verdict.top1 and verdict.top1.difference.mean,
        "val_loss_mean": loss[0],
        "val_loss_std": loss[1],
        "parameters": verdict.runs[0].record["parameters"],
        "images_per_second": speed[0],
        "peak_memory_mb": costs.peak_memory(verdict),
        "flops": costs.flops(verdict),
        "images_per_second_std": speed[1],
        "speeds_compare": cost.speeds_compare,
        "copies": verdict.copies,
    }


def _not_a_formula(value: Any) -> Any:
    """The value, with a quote before text that a spreadsheet would run as a formula."""
    is_risky = isinstance(value, str) and value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_risky else value
