"""The verdicts as rows of text, for the terminal, the report and W&B alike."""

from rich import box
from rich.table import Table
from rich.text import Text

from vitmask.comparison.statistics import ERROR_RATE, Difference
from vitmask.comparison.verdicts import Comparison, Verdict
from vitmask.terminal import console, printable, say

COLUMNS = ["backend", "numerics", "outcome", "top-1", "difference", "in val loss", "seeds"]
TONES = {"rounding": "green", "equivalent": "green", "better": "green", "precision": "yellow"}
TONES |= {"different": "red", "non-finite": "red", "worse": "red"}


def row_of(verdict: Verdict) -> list[str]:
    top1 = verdict.final("val/top1")
    return [
        verdict.backend,
        verdict.numerics.verdict,
        verdict.outcome,
        "" if top1 is None else f"{top1:.2f}",
        _with_interval(verdict.top1.difference if verdict.top1 else None, digits=2),
        _with_interval(verdict.val_loss, digits=3),
        str(len(verdict.pairs) or len(verdict.group.finished(verdict.backend))),
    ]


def explain_numerics(verdict: Verdict) -> str:
    found = verdict.numerics
    where = (
        f" Decided by {found.layer or 'the loss'} at step {found.step:,}, seed {found.seed}."
        if found.step is not None
        else ""
    )
    return found.explanation + where


def method(comparison: Comparison) -> str:
    return (
        f"Differences are from {comparison.baseline}, paired by seed. The intervals hold together with "
        f"{1 - ERROR_RATE:.0%} confidence. The margin for equivalence is {comparison.margin:g} top-1 points."
    )


def print_verdicts(comparison: Comparison) -> None:
    for group in comparison.groups:
        say(f"\n{group.title}" if group.title else "", "bold")
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
        for column in COLUMNS:
            table.add_column(column, overflow="fold", no_wrap=column != "backend")
        for verdict in comparison.within(group):
            name, *cells = row_of(verdict)
            table.add_row(Text(printable(name)), *(Text(cell, TONES.get(cell, "")) for cell in cells))
        console.print(table)
        for verdict in comparison.within(group):
            say(f"\n{verdict.backend}", "bold")
            say(f"  {verdict.numerics.verdict}: {explain_numerics(verdict)}")
            if not verdict.is_baseline:
                say(f"  {verdict.outcome}: {comparison.explain_outcome(verdict)}")
    say("\n" + "\n".join([method(comparison), *comparison.notes]))
    for omission in comparison.omissions:
        say(f"Left out ({omission.kind}): {omission.path}. {omission.reason.partition(chr(10))[0]}", "yellow")


def _with_interval(difference: Difference | None, digits: int) -> str:
    if difference is None:
        return ""
    half = "" if difference.high is None else f" ±{difference.high - difference.mean:.{digits}f}"
    return f"{difference.mean:+z.{digits}f}{half}"
