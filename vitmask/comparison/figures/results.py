"""The figures of the final scores: each arm's difference, a swept number, and accuracy against cost."""

import re
from collections import defaultdict
from collections.abc import Callable

import numpy as np
from matplotlib.axes import Axes

from vitmask.comparison import costs
from vitmask.comparison.costs import Costs, Spread
from vitmask.comparison.figures import style
from vitmask.comparison.figures.style import Look, Palette, Plot
from vitmask.comparison.tables import typeset
from vitmask.comparison.verdicts import Comparison, Point, Verdict

_TOP1 = "Top-1 accuracy (%)"
_OUTCOMES: dict[str, Look] = {
    "better": {"color": style.BLUE, "marker": "^"},
    "worse": {"color": style.VERMILION, "marker": "v"},
    "equivalent": {"color": style.INK, "marker": "s"},
    "inconclusive": {"color": style.GREY, "marker": "o", "markerfacecolor": "white"},
}


def draw(comparison: Comparison, cost: Costs, palette: Palette) -> list[Plot]:
    """Those for which the runs have something to show."""
    plots = _sweep(comparison, palette), _differences(comparison), _cost(comparison, cost, palette)
    return [plot for plot in plots if plot]


def _differences(comparison: Comparison) -> Plot | None:
    judged = [(verdict, verdict.top1.difference) for verdict in comparison.verdicts if verdict.top1]
    if not judged or comparison.is_of_evaluations:
        return None
    labels = [
        style.wrapped(_flagged(f"{verdict.label} {verdict.group.title}".strip(), [verdict]), 44)
        for verdict, _ in judged
    ]
    longest = max(len(line) for label in labels for line in label.splitlines())
    baselines = {verdict.group.baseline or "" for verdict, _ in judged}
    baseline = baselines.pop() if len(baselines) == 1 else "the baseline"
    title = style.wrapped(f"Top-1 difference from {baseline} (points)", 44)
    row = 0.06 + style.LINE * max(label.count("\n") + 1 for label in labels)
    height = 0.55 + style.LINE * title.count("\n") + max(len(labels) * row, 0.5)
    found = {verdict.outcome for verdict, _ in judged}
    looks = {outcome: look for outcome, look in _OUTCOMES.items() if outcome in found}
    figure = style.with_legend(max(style.COLUMN, 2.4 + style.LETTER * longest), height, looks)
    axes = figure.subplots()
    axes.axvspan(-comparison.margin, comparison.margin, color="#e6e6e6", linewidth=0, zorder=0)
    axes.axvline(0, color=style.INK, linewidth=0.6)
    for place, (verdict, gap) in enumerate(judged):
        half = None if gap.high is None else gap.high - gap.mean
        axes.errorbar(gap.mean, place, xerr=half, capsize=2, **looks[verdict.outcome])
    axes.set_ylim(len(judged) - 0.5, -0.5)
    axes.set_xlabel(title)
    axes.set_yticks(range(len(judged)), labels)
    axes.locator_params(axis="x", nbins=4)
    beside = axes.secondary_yaxis("right")
    beside.set_yticks(range(len(judged)), [typeset(gap) for _, gap in judged])
    for side in (axes, beside):
        side.tick_params(axis="y", length=0)
        side.spines[["left", "right"]].set_visible(False)
    caption = (
        "Each arm's mean difference in final top-1 accuracy, with its confidence interval. The grey band is "
        f"the margin of {comparison.margin:g} points, within which a difference does not matter."
    )
    return Plot("differences", "Differences from the baseline", caption, figure)


def _sweep(comparison: Comparison, palette: Palette) -> Plot | None:
    if not (series := {key: _lines(comparison, key) for key in comparison.series}):
        return None
    arms = {
        label: [point.verdict for point in line] for lines in series.values() for label, line in lines.items()
    }
    looks = {label: palette.look(label, own) for label, own in arms.items()}
    legend = {_flagged(label, own): looks[label] for label, own in arms.items()}
    figure, row = style.panels(len(series), legend, sharey=True)
    for axes, (key, lines) in zip(row, series.items(), strict=True):
        values = sorted({point.value for line in lines.values() for point in line})
        for label, line in lines.items():
            own = sorted({point.value for point in line})
            scores = [_top1([point.verdict for point in line if point.value == value]) for value in own]
            _with_spread(axes, [Spread(value, None) for value in own], scores, looks[label])
        if _is_geometric(values):
            style.logarithmic(axes.xaxis)
        if len(values) <= 7:
            axes.set_xticks(values, [f"{value:.4g}" for value in values])
            axes.minorticks_off()
        axes.set_xlabel(style.wrapped(key, 44))
    row[0].set_ylabel(_TOP1)
    caption = (
        "Means over seeds, with one standard deviation. A line has no point where a run went non-finite."
    )
    return Plot("sweep", f"Accuracy against {' and '.join(series)}", caption, figure)


def _cost(comparison: Comparison, cost: Costs, palette: Palette) -> Plot | None:
    unit, size = costs.flop_unit(comparison.verdicts)
    measures: dict[str, Callable[[Verdict], Spread | None]] = {
        f"{unit} per image": lambda verdict: Spread(n / size, None) if (n := costs.flops(verdict)) else None,
        "Training images per second": lambda verdict: (
            None if cost.speeds_compare is False else cost.speed(verdict)
        ),
    }
    scored = [verdict for verdict in comparison.verdicts if _top1([verdict])]
    if not (measures := {title: measure for title, measure in measures.items() if any(map(measure, scored))}):
        return None
    lines: dict[str, dict[str, list[Verdict]]] = defaultdict(lambda: defaultdict(list))
    for verdict in sorted(scored, key=lambda verdict: (costs.flops(verdict) or 0, not verdict.is_baseline)):
        lines[_line_label(comparison, verdict.label)][verdict.group.title].append(verdict)
    looks, legend = {}, {}
    for label, by_group in lines.items():
        own = [verdict for point in by_group.values() for verdict in point]
        is_joined = len({costs.flops(verdict) for verdict in own}) > 1  # as in a sweep of widths
        looks[label] = palette.look(label, own) | ({} if is_joined else {"linestyle": ""})
        legend[_flagged(label, own)] = looks[label]
    figure, row = style.panels(len(measures), legend, sharey=True)
    for axes, (title, measure) in zip(row, measures.items(), strict=True):
        for label, by_group in lines.items():
            points = by_group.values()
            _with_spread(
                axes, [measure(point[0]) for point in points], list(map(_top1, points)), looks[label]
            )
        values = [found.mean for found in map(measure, scored) if found]
        if max(values) > 10 * min(values):
            style.logarithmic(axes.xaxis)
        else:  # so that a difference of 1% does not span the panel
            low, high = axes.get_xlim()
            axes.set_xlim(min(low, 0.9 * min(values)), max(high, 1.1 * max(values)))
        axes.set_xlabel(title)
    row[0].set_ylabel(_TOP1)
    caption = "Means over seeds, with one standard deviation."
    caption += " Speed is left out, since it was not measured alike." * (cost.speeds_compare is False)
    return Plot("speed", "Accuracy against cost", caption, figure)


def _flagged(label: str, verdicts: list[Verdict]) -> str:
    """The label, and any answer that is a fault, so that no figure shows a bug as a gain."""
    faults = sorted(style.FAULTS.keys() & {verdict.answer for verdict in verdicts})
    return f"{label} ({', '.join(faults)})" if faults else label


def _lines(comparison: Comparison, key: str) -> dict[str, list[Point]]:
    lines: dict[str, list[Point]] = defaultdict(list)
    for label, points in comparison.series[key].items():
        lines[_line_label(comparison, label)] += points
    return lines


def _line_label(comparison: Comparison, label: str) -> str:
    """Evaluations of a sweep's runs share a line if the runs' names differ only by seed."""
    return re.sub(r"model\.weights=|-seed\d+", "", label) if comparison.is_of_evaluations else label


def _top1(verdicts: list[Verdict]) -> Spread | None:
    """None if a run went non-finite, since the others would flatter it."""
    if any(run.diverged for verdict in verdicts for run in verdict.runs):
        return None
    return Spread.of(score for verdict in verdicts for score in verdict.scores("val/top1"))


def _with_spread(axes: Axes, across: list[Spread | None], up: list[Spread | None], look: Look) -> None:
    (x, x_error), (y, y_error) = (
        np.array([each or (None, None) for each in side], float).T for side in (across, up)
    )
    axes.errorbar(
        x, y, y_error, x_error, fmt="none", color=look["color"], elinewidth=0.6, capsize=1.5, capthick=0.6
    )
    axes.plot(x, y, **look)


def _is_geometric(values: list[float]) -> bool:
    """Whether sorted values span a wide range, and lie more evenly on a log scale."""
    if len(values) < 3 or not 0 < 4 * values[0] <= values[-1]:
        return False
    linear, log = np.diff(values), np.diff(np.log(values))
    return bool(log.max() / log.sum() < linear.max() / linear.sum())
