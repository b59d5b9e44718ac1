"""The report's plots. Long runs are binned, so that their size does not grow with the run."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullFormatter

from vitmask.comparison.runs import Run
from vitmask.comparison.verdicts import Verdict
from vitmask.runs.logs import Row, scalars_of
from vitmask.terminal import printable

Series = tuple[np.ndarray, np.ndarray]  # steps, and the values at them

_POINTS = 150
_GAP_FLOOR = 1e-8  # stands for "the same bits" on a log scale
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b3294", "#8c510a"]
_BASELINE, _CONTROL = "#1b1f24", "#8b949e"
_STYLE: Any = {
    "text.parse_math": False,  # a $ in a backend's name is a $
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # TrueType, which publishers ask for
    "svg.hashsalt": "vitmask",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "lines.linewidth": 1.3,
    "legend.frameon": False,
}


class Plot(NamedTuple):
    """A figure of the report."""

    name: str  # in its PDF's name
    title: str
    caption: str
    figure: Figure


@contextmanager
def styled() -> Iterator[None]:
    """A block to draw and save in. It hides warnings of empty bins, and of glyphs that only browsers have."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        yield


def draw(verdicts: list[Verdict], margin: float) -> list[Plot]:
    """The plots of one group, as far as its runs have something to show."""
    verdicts = [verdict for verdict in verdicts if verdict.runs[0].started]
    palette = iter(_COLOURS * len(verdicts))
    colours = {
        v.backend: _BASELINE if v.is_baseline else _CONTROL if v.runs[0].is_control else next(palette)
        for v in verdicts
    }
    plots = [_curves(verdicts, colours)]
    if paired := [verdict for verdict in verdicts if verdict.pairs]:
        plots.append(_gaps(paired, colours, margin))
    if timed := [v for v in verdicts if v.speed("images_per_second") and v.scores("val/top1")]:
        plots.append(_speed(timed, colours))
    if probed := [v for v in verdicts if any(row["sites"] for run in v.runs for row in run.probes)]:
        plots += [_errors(probed), _scores(probed, colours)]
    return plots


def _curves(verdicts: list[Verdict], colours: dict[str, str]) -> Plot:
    figure, (loss, val_loss, top1) = _panels(
        verdicts, colours, "Training loss", "Validation loss", "Top-1, %"
    )
    for verdict in verdicts:
        runs, colour = [run for run in verdict.runs if run.finished] or verdict.runs, colours[verdict.backend]
        _band(loss, [(run.steps, run.losses) for run in runs], colour, points=_POINTS // 2)
        for axes, metric in ((val_loss, "val/loss"), (top1, "val/top1")):
            _band(axes, [_series(run.validations, metric) for run in runs], colour)
    caption = "Lines are means over seeds. Bands reach from the lowest seed to the highest."
    return Plot("curves", "Loss and accuracy", caption, figure)


def _gaps(verdicts: list[Verdict], colours: dict[str, str], margin: float) -> Plot:
    figure, (gap, forest) = _panels(
        verdicts, colours, "Loss gap to the baseline, same seed", "Final top-1 difference, points"
    )
    for place, verdict in enumerate(verdicts):
        colour, (steps, gaps) = colours[verdict.backend], verdict.loss_gaps()
        if gaps.size:
            steps, largest = _binned(steps, np.maximum(gaps, _GAP_FLOOR), np.nanmax, _POINTS)
            gap.plot(steps, np.median(largest, axis=0), color=colour)
            if verdict.runs[0].is_control:
                gap.fill_between(
                    steps, _GAP_FLOOR, largest.max(axis=0), color=colour, alpha=0.25, linewidth=0
                )
        assert verdict.top1 is not None
        found = verdict.top1.difference
        by_seed = [ours.final["val/top1"] - theirs.final["val/top1"] for ours, theirs in verdict.pairs]
        forest.plot(by_seed, [place + 0.18] * len(by_seed), "|", color=colour, markersize=6)
        forest.errorbar(
            found.mean, place, xerr=(found.high or found.mean) - found.mean, fmt="o", color=colour, capsize=3
        )
    _log_scale(gap)
    forest.axvspan(-margin, margin, color="#2da44e", alpha=0.12, linewidth=0)
    forest.axvline(0, color=_BASELINE, linewidth=0.6)
    forest.set(ylim=(len(verdicts) - 0.4, -0.6), xlabel="")
    forest.set_yticks(range(len(verdicts)), [_short(verdict.backend) for verdict in verdicts])
    forest.tick_params(axis="y", length=0)
    figure.set_figheight(max(3.3, 1.2 + 0.25 * len(verdicts)))
    forest.spines["left"].set_visible(False)
    yardstick = (
        "The grey area is the control: how far rounding alone moves this curve."
        if any(verdict.runs[0].is_control for verdict in verdicts)
        else "Add attention=control to the sweep to see how far rounding alone moves this curve."
    )
    caption = (
        f"Left: the median over seeds; {_GAP_FLOOR:g} stands for equal bits. {yardstick} A bug shows as a "
        "gap from the first steps. Right: each interval, with a tick for each seed, and the margin in green."
    )
    return Plot("gaps", "How far the runs drift apart", caption, figure)


def _speed(verdicts: list[Verdict], colours: dict[str, str]) -> Plot:
    figure, (axes,) = _panels(verdicts, colours, "Final top-1, %")
    for verdict in verdicts:
        point: Any = verdict.speed("images_per_second"), verdict.mean("val/top1")
        colour = colours[verdict.backend]
        axes.errorbar(
            point[0], point[1], yerr=verdict.deviation("val/top1"), fmt="o", color=colour, capsize=3
        )
        axes.annotate(_short(verdict.backend), point, (6, 4), textcoords="offset points", color=colour)
    axes.set(xlabel="images per second")
    axes.margins(0.12)
    caption = (
        "Means over seeds, with one standard deviation. Speeds compare only on an otherwise idle machine."
    )
    return Plot("speed", "Accuracy against speed", caption, figure)


def _errors(verdicts: list[Verdict]) -> Plot:
    keys = {verdicts[0].runs[0].dtype: "budget_used"} | {"float32": "float32_budget_used"}
    columns = min(len(verdicts), 5)
    blocks = -(-len(verdicts) // columns)
    figure = Figure(figsize=(10, 0.4 + 1.9 * blocks * len(keys)), layout="constrained")
    grid = figure.subplots(blocks * len(keys), columns, squeeze=False)
    for axes in grid.flat:
        axes.set_visible(False)
    for place, verdict in enumerate(verdicts):
        for offset, (name, key) in enumerate(keys.items()):
            axes = grid[place // columns * len(keys) + offset, place % columns]
            steps, layers, used = _budget_grid(verdict.runs, key)
            image = axes.imshow(
                used, cmap="RdBu_r", norm=LogNorm(0.01, 100), aspect="auto", interpolation="none"
            )
            ticks = np.unique(np.linspace(0, len(steps) - 1, 3).round().astype(int))
            axes.set_xticks(ticks, [f"{steps[tick]:,}" for tick in ticks])
            # A panel whose layers are those of its neighbour shares its labels.
            has_own = place % columns == 0 or layers != _budget_grid(verdicts[place - 1].runs, key)[1]
            labelled = range(0, len(layers), -(-len(layers) // 12)) if has_own else []
            axes.set_yticks(labelled, [_short(layers[row], 32) for row in labelled])
            axes.set_title(f"{_short(verdict.backend)}\n{name}", fontsize=9)
            axes.set_visible(True)
    bar = figure.colorbar(
        image, ax=grid, extend="both", label="error / rounding budget", aspect=12 * len(grid)
    )
    bar.set_ticks([0.01, 0.1, 1, 10, 100], labels=["0.01", "0.1", "1", "10", "100"])
    caption = (
        "The worst of the output and the three gradients against float64, over all seeds, by layer and step. "
        "Blue is within what rounding allows, and red is beyond it."
    )
    return Plot("errors", "Error by layer and step", caption, figure)


def _scores(verdicts: list[Verdict], colours: dict[str, str]) -> Plot:
    panels = {
        "Largest attention score": "probe/max_score",
        "Lowest entropy of a layer, nats": "probe/entropy",
        "Largest relative error of the output": "probe/output_error",
    }
    figure, all_axes = _panels(verdicts, colours, *panels)
    for axes, metric in zip(all_axes, panels.values(), strict=True):
        for verdict in verdicts:
            series = [_series(list(map(scalars_of, run.probes)), metric) for run in verdict.runs]
            _band(axes, series, colours[verdict.backend])
        if metric != "probe/entropy":
            _log_scale(axes)
    caption = "Rounding costs more as scores grow and attention sharpens, so precision is lost late."
    return Plot("scores", "Score growth and entropy", caption, figure)


def _panels(verdicts: list[Verdict], colours: dict[str, str], *titles: str) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(10, 3.3), layout="constrained")
    panels = list(figure.subplots(1, len(titles), squeeze=False)[0])
    for axes, title in zip(panels, titles, strict=True):
        axes.set(title=title, xlabel="step")
        axes.locator_params(axis="x", nbins=5)
    handles = [Line2D([], [], color=colours[verdict.backend], linewidth=2.5) for verdict in verdicts]
    names = [f" {_short(verdict.backend, 40)}" for verdict in verdicts]  # a leading _ would hide the entry
    figure.legend(handles, names, loc="outside lower center", ncols=min(len(names), 5))
    return figure, panels


def _band(axes: Axes, series: list[Series], colour: str, points: int = _POINTS) -> None:
    """Draw the mean of the series as a line, and their range as a band."""
    steps = np.unique(np.concatenate([own_steps for own_steps, _ in series]))
    if not len(steps):
        return
    values = np.full((len(series), len(steps)), np.nan)
    for row, (own_steps, own_values) in zip(values, series, strict=True):
        row[np.searchsorted(steps, own_steps)] = own_values
    steps, values = _binned(steps, values, np.nanmean, points)
    # Each line is thinner than the one under it, so that equal curves all stay visible.
    width, marker = max(0.8, 2.8 * 0.72 ** len(axes.lines)), "." if len(steps) < 3 else None
    axes.plot(steps, np.nanmean(values, axis=0), color=colour, linewidth=width, marker=marker)
    axes.fill_between(
        steps, np.nanmin(values, axis=0), np.nanmax(values, axis=0), color=colour, alpha=0.15, linewidth=0
    )


def _binned(steps: np.ndarray, values: np.ndarray, reduce: Callable[..., Any], points: int) -> Series:
    bins = np.array_split(np.arange(len(steps)), min(points, len(steps)))
    columns = [reduce(values[:, places], axis=1) for places in bins]
    return np.array([steps[places].mean() for places in bins]), np.stack(columns, axis=1)


def _series(rows: list[Row], metric: str) -> Series:
    return np.array([row["step"] for row in rows], int), np.array([row.get(metric) for row in rows], float)


def _budget_grid(runs: list[Run], key: str) -> tuple[list[int], list[str], np.ndarray]:
    """The steps, the layers, and the most budget that any seed used in each."""
    rows = [row for run in runs for row in run.probes]
    steps = sorted({row["step"] for row in rows})
    layers = list(dict.fromkeys(name for row in rows for name in row["sites"]))
    used = np.full((len(layers), len(steps)), np.nan)
    for row in rows:
        for layer, site in row["sites"].items():
            if key in site:  # null is a NaN in the result, which is off the scale
                cell = layers.index(layer), steps.index(row["step"])
                used[cell] = np.fmax(used[cell], np.clip(100 if site[key] is None else site[key], 0.01, 100))
    return steps, layers, used


def _log_scale(axes: Axes) -> None:
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:g}")  # the usual labels need the math parser
    low, high = axes.get_ylim()
    axes.set_ylim(10 ** np.floor(np.log10(low)), 10 ** np.ceil(np.log10(high)))
    axes.yaxis.set_minor_formatter(NullFormatter())


def _short(name: str, limit: int = 26) -> str:
    return printable(name if len(name) <= limit else f"{name[: limit // 2 - 1]}…{name[-limit // 2 :]}")
