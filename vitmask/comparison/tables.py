"""The verdicts as text, for the terminal, the report and W&B alike."""

import textwrap
from itertools import compress

from rich import box
from rich.table import Table
from rich.text import Text

from vitmask.comparison.answers import answer_of, summary_of
from vitmask.comparison.statistics import ERROR_RATE, MAX_SEEDS, Difference
from vitmask.comparison.verdicts import Comparison, Verdict
from vitmask.terminal import console, printable, say

COLUMNS = ["backend", "numerics", "outcome", "top-1", "difference", "in val loss", "seeds"]
TONES = dict.fromkeys(("luck", "rounding", "equivalent", "better"), "green")
TONES |= dict.fromkeys(("bug", "different", "non-finite", "worse"), "red") | {"precision": "yellow"}
_WIDTH = 80
_INDENT = " " * 12


def row_of(verdict: Verdict) -> list[str]:
    top1 = verdict.final("val/top1")
    return [
        verdict.label,
        verdict.numerics.verdict,
        verdict.outcome,
        "" if top1 is None else f"{top1:.2f}",
        _with_interval(verdict.top1.difference if verdict.top1 else None, digits=2),
        _with_interval(verdict.val_loss, digits=3),
        str(len(verdict.pairs) or len(verdict.group.finished(verdict.backend))),
    ]


def answer_and_summary(comparison: Comparison, verdict: Verdict) -> tuple[str, str]:
    return answer_of(verdict), summary_of(verdict, comparison.baseline_of(verdict))


def explain_numerics(verdict: Verdict) -> str:
    found = verdict.numerics
    where = (
        f" Decided by {found.layer or 'the loss'} at step {found.step:,}, seed {found.seed}."
        if found.step is not None
        else ""
    )
    return found.explanation + where


def method(comparison: Comparison) -> str:
    if comparison.baseline is None:
        return "Every backend crashed, so there is no baseline."
    later = f" This is look {comparison.look} at these runs, and the intervals allow for the earlier ones."
    return (
        f"Differences are from {comparison.baseline}, paired by seed. The chance of any false outcome is at "
        f"most {ERROR_RATE:.0%}. The margin for equivalence is {comparison.margin:g} top-1 points."
    ) + later * (comparison.look > 1)


def print_verdicts(comparison: Comparison) -> None:
    """The answers first, then the figures behind them."""
    width = min(console.width, _WIDTH)

    def paragraph(text: str, style: str | None = None, indent: str = "") -> None:
        say("\n".join(_wrapped(text, width, indent)), style)

    for group in comparison.groups:
        say("")
        if group.title:
            paragraph(group.title, "bold underline")
        for verdict in comparison.within(group):
            answer, summary = answer_and_summary(comparison, verdict)
            word = Text(answer.ljust(len(_INDENT)), f"bold {TONES.get(answer, '')}")
            console.print(word + Text(printable(verdict.backend), "bold not dim default"), width=width)
            paragraph(summary, indent=_INDENT)
        say("")
        console.print(_figures(comparison.within(group)), width=width)
    say("")
    for verdict in comparison.verdicts:
        if verdict.outcome == "inconclusive" and verdict.top1 and not verdict.can_settle:
            paragraph(f"{verdict.name}: {comparison.explain_outcome(verdict)}")
    still_open = [verdict for verdict in comparison.verdicts if verdict.can_settle]
    if any(len(verdict.pairs) == 1 for verdict in still_open):
        paragraph("One seed is enough for an answer. An outcome takes three or more.")
    elif needed := [verdict.top1.seeds_needed or 0 for verdict in still_open if verdict.top1]:
        how = "" if comparison.verdicts[0].runs[0].is_watched else " sweep.max_seeds adds them."
        about = "over" if max(needed) == MAX_SEEDS else "about"
        paragraph(f"To settle every outcome would take {about} {max(needed):,} seeds in all.{how}")
    paragraph(method(comparison))
    for note in comparison.notes:
        paragraph(note, "yellow")
    for omission in comparison.omissions:
        paragraph(f"Left out ({omission.kind}):", "yellow")
        say(f"  {omission.path}")
        paragraph(omission.reason.partition("\n")[0], indent="  ")


def _figures(verdicts: list[Verdict]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    shown = [column != "in val loss" for column in COLUMNS]
    for column in compress(COLUMNS, shown):
        table.add_column(column, overflow="fold", no_wrap=column != "backend")
    for verdict in verdicts:
        name, *cells = compress(row_of(verdict), shown)
        table.add_row(Text(printable(name)), *(Text(cell, TONES.get(cell, "")) for cell in cells))
    return table


def _wrapped(text: str, width: int, indent: str) -> list[str]:
    return textwrap.wrap(text, width, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)


def _with_interval(difference: Difference | None, digits: int) -> str:
    if difference is None:
        return ""
    half = "" if difference.high is None else f" ±{difference.high - difference.mean:.{digits}f}"
    return f"{difference.mean:+z.{digits}f}{half}"
