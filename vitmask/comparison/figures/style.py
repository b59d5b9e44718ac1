"""The look of every figure: its size, its type, and how an arm is drawn and named."""

import textwrap
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter

from vitmask.comparison.verdicts import Verdict
from vitmask.terminal import printable

Look = dict[str, Any]  # arguments of `plot`

COLUMN, PAGE = 3.3, 6.8  # the inches of a paper's column, and of its two columns
# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
)
INK, GREY = "#000000", "#808080"
FAULTS = {"precision": "#f0b030", "bug": "#8c1515", "non-finite": INK}  # they differ in grey too
LINE, LETTER = 0.135, 0.058  # about the inches that a label's line and letter take
_MARKERS = "s^Dv<>p"  # one more than the colours, so that no pair of them comes back soon
_STYLE: Any = {
    "text.parse_math": False,  # a $ in a label is a $
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # TrueType, which publishers ask for
    "svg.hashsalt": "vitmask",
    "font.size": 7.5,
    "axes.titlesize": 7.5,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e6e6",
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.0,
    "lines.markersize": 4,
    "lines.markeredgewidth": 0.8,
    "legend.frameon": False,
    "legend.columnspacing": 1.2,
    "legend.handletextpad": 0.3,
}


class Plot(NamedTuple):
    """A figure of the report."""

    name: str  # in its file's name
    title: str
    caption: str
    figure: Figure
    group: str = ""  # the title of the group that it is of


@contextmanager
def styled() -> Iterator[None]:
    """A block to draw and save in. It hides warnings of empty bins, and of glyphs that only browsers have."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        yield


class Palette:
    """Gives each label a colour and a marker, and the same ones in every figure."""

    def __init__(self) -> None:
        self._places: dict[str, int] = {}

    def look(self, label: str, verdicts: list[Verdict]) -> Look:
        """How to draw those arms as one line. The baseline lies on top, dashed, so that it hides nothing."""
        if any(verdict.is_baseline for verdict in verdicts):
            return {"color": INK, "marker": "o", "linestyle": (0, (3, 2)), "zorder": 3}
        if verdicts[0].runs[0].is_control:
            return {"color": GREY, "marker": "x"}
        place = self._places.setdefault(label, len(self._places))
        again = {"markerfacecolor": "white", "linestyle": (0, (1, 1))} if place // len(COLOURS) % 2 else {}
        return {"color": COLOURS[place % len(COLOURS)], "marker": _MARKERS[place % len(_MARKERS)], **again}


def panels(count: int, looks: Mapping[str, Look], **shared: Any) -> tuple[Figure, list[Any]]:
    """A row of panels, with a legend below. One fills a column, and more fill the page."""
    figure = with_legend(
        COLUMN if count == 1 else PAGE,
        2.15,
        dict(sorted(looks.items(), key=lambda item: item[1]["color"] != INK)),
    )
    row = list(figure.subplots(1, count, squeeze=False, **shared)[0])
    for axes in row:
        axes.grid(axis="y")
        axes.locator_params(axis="x", nbins=5)
    return figure, row


def with_legend(width: float, height: float, looks: Mapping[str, Look]) -> Figure:
    """A figure with so many inches to draw in, above a legend of as few rows as fit."""
    labels = [wrapped(label, 46) for label in looks]
    for count in range(len(labels), 0, -1):
        columns = ["\n".join(column).splitlines() for column in np.array_split(np.array(labels), count)]
        if sum(0.36 + LETTER * max(map(len, lines), default=0) for lines in columns) <= width:
            break
    figure = Figure(figsize=(width, height + 1.15 * LINE * max(map(len, columns))), layout="constrained")
    handles = [Line2D([], [], **look) for look in looks.values()]
    legend = figure.legend(handles, [" "] * len(labels), loc="outside lower center", ncols=count)
    for text, label in zip(legend.get_texts(), labels, strict=True):  # a leading _ would have hidden it
        text.set_text(label)
    return figure


def wrapped(label: str, width: int) -> str:
    """A label on up to three lines. A longer one loses its middle."""
    lines = textwrap.wrap(printable(label), width, break_on_hyphens=False)
    return "\n".join(lines if len(lines) <= 3 else [f"{lines[0]}…", *lines[-2:]])


def logarithmic(axis: Axis) -> None:
    """Put an axis, once it has its data, on a log scale with plain numbers."""
    axis.axes.set(**{f"{axis.axis_name}scale": "log"})  # type: ignore[attr-defined]
    low, high = axis.get_view_interval()
    if high < 100 * low:
        room = max(1, (5 * low / high) ** 0.5)  # for two ticks at least
        axis.axes.set(**{f"{axis.axis_name}lim": (low / room, high * room)})  # type: ignore[attr-defined]
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter(lambda value, _: number(value))  # the usual labels need the math parser
    axis.set_minor_formatter(NullFormatter())


def number(value: float) -> str:
    """As people write it: 0.25, 384, 3e-4."""
    if 0 < abs(value) < 1e-3:
        digits, exponent = f"{value:.2e}".split("e")
        return f"{float(digits):g}e{int(exponent)}"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
