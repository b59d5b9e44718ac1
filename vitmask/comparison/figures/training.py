"""One group's figures over the steps. Long runs are binned, so that their size does not grow with the run."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from vitmask.comparison.figures import style
from vitmask.comparison.figures.style import Look, Palette, Plot
from vitmask.comparison.runs import Run
from vitmask.comparison.verdicts import Verdict
from vitmask.runs.logs import Row, scalars_of

Series = tuple[np.ndarray, np.ndarray]  # steps, and the values at them
Looks = dict[str, Look]  # by the arm's label

_POINTS = 40
_MOST_BANDS = 4  # more would hide the lines
_GAP_FLOOR = 1e-8  # stands for "the same bits" on a log scale
_WITHIN_BUDGET = LinearSegmentedColormap.from_list("within", ["#f3f7fb", "#86b8dc"])


def draw(verdicts: list[Verdict], palette: Palette) -> list[Plot]:
    """Those for which the runs have something to show."""
    if not (verdicts := [v for v in verdicts if v.runs[0].started and not v.runs[0].is_evaluation]):
        return []
    looks = {verdict.label: palette.look(verdict.label, [verdict]) for verdict in verdicts}
    plots = [_curves(verdicts, looks)]
    if paired := [verdict for verdict in verdicts if verdict.loss_gaps()[1].size]:
        plots.append(_gaps(paired, looks))
    if probed := [v for v in verdicts if any(row["sites"] for run in v.runs for row in run.probes)]:
        plots += [_errors(probed), _scores(probed, looks)]
    return [plot._replace(group=verdicts[0].group.title) for plot in plots]


def _curves(verdicts: list[Verdict], looks: Looks) -> Plot:
    figure, _ = _over_steps(
        verdicts,
        looks,
        {
            "Training loss": lambda run: (run.steps, run.losses),
            "Validation loss": lambda run: _series(run.validations, "val/loss"),
            "Top-1 accuracy (%)": lambda run: _series(run.validations, "val/top1"),
        },
    )
    whose = "A band" if len(verdicts) <= _MOST_BANDS else "The baseline's band"
    caption = f"Lines are means over seeds and neighbouring steps. {whose} covers all seeds."
    return Plot("curves", "Loss and accuracy", caption, figure)


def _scores(verdicts: list[Verdict], looks: Looks) -> Plot:
    def probed(metric: str) -> Callable[[Run], Series]:
        return lambda run: _series(list(map(scalars_of, run.probes)), f"probe/{metric}")

    figure, (score, _, error) = _over_steps(
        verdicts,
        looks,
        {
            "Largest attention score": probed("max_score"),
            "Lowest entropy (nats)": probed("entropy"),
            "Largest output error": probed("output_error"),
        },
    )
    style.logarithmic(score.yaxis)
    style.logarithmic(error.yaxis)
    caption = "The extremes over layers. Rounding costs more as scores grow and attention sharpens."
    return Plot("scores", "Score growth and entropy", caption, figure)


def _gaps(verdicts: list[Verdict], looks: Looks) -> Plot:
    figure, (axes,) = style.panels(1, {verdict.label: looks[verdict.label] for verdict in verdicts})
    for place, verdict in enumerate(verdicts):
        steps, gaps = verdict.loss_gaps()
        steps, largest = _binned(steps, np.maximum(gaps, _GAP_FLOOR), np.nanmax)
        _line(axes, steps, np.median(largest, axis=0), looks[verdict.label], place)
        if verdict.runs[0].is_control:
            axes.fill_between(
                steps, _GAP_FLOOR, largest.max(axis=0), color=style.GREY, alpha=0.25, linewidth=0
            )
    axes.set(xlabel="Step", ylabel="Loss gap to the baseline")
    style.logarithmic(axes.yaxis)
    yardstick = (
        "The grey area is the control: how far rounding alone moves this curve."
        if any(verdict.runs[0].is_control for verdict in verdicts)
        else "Add attention=control to the sweep to see how far rounding alone moves this curve."
    )
    caption = (
        f"The median over the pairs that share a seed; {style.number(_GAP_FLOOR)} stands for equal bits. "
        f"{yardstick} A bug, or a change that is meant, shows as a gap from the first steps."
    )
    return Plot("gaps", "How far the runs drift apart", caption, figure)


def _errors(verdicts: list[Verdict]) -> Plot:
    grids = [_budget_grid(verdict.runs) for verdict in verdicts]
    columns = min(len(verdicts), 4 if max(len(verdict.label) for verdict in verdicts) <= 40 else 2)
    titles = [style.wrapped(verdict.label, 88 // max(columns, 2) - 2) for verdict in verdicts]
    rows, most_layers = -(-len(verdicts) // columns), min(12, max(len(layers) for _, layers, _ in grids))
    height = 0.35 + style.LINE * (max(most_layers, 3) + max(title.count("\n") + 1 for title in titles))
    width = style.PAGE if columns > 1 else style.COLUMN
    figure = Figure(figsize=(width, 0.35 + max(rows * height, 1.3)), layout="constrained")
    row, causes, within = [], {}, LogNorm(0.01, 1)
    for place, (verdict, (steps, layers, used)) in enumerate(zip(verdicts, grids, strict=True)):
        row.append(axes := figure.add_subplot(rows, columns, place + 1))
        cause = verdict.answer if verdict.answer in style.FAULTS else "precision"
        colours = _WITHIN_BUDGET.with_extremes(over=style.FAULTS[cause])
        axes.imshow(used, cmap=colours, norm=within, aspect="auto", interpolation="none")
        if (used > 1).any():
            causes[cause] = Patch(color=style.FAULTS[cause], label=f"beyond the budget: {cause}")
        ticks = np.unique(np.linspace(0, len(steps) - 1, 3 if len(steps) > 4 else 4).round().astype(int))
        axes.set_xticks(ticks, [f"{steps[tick]:,}" for tick in ticks])
        has_own = place % columns == 0 or layers != grids[place - 1][1]  # or else it shares its neighbour's
        labelled = range(0, len(layers), -(-len(layers) // 12)) if has_own else []
        axes.set_yticks(labelled, [layers[at][-24:] for at in labelled])
        axes.set(title=titles[place], xlabel="Step" if place + columns >= len(verdicts) else "")
        axes.spines[:].set_visible(False)
    bar = figure.colorbar(
        ScalarMappable(within, _WITHIN_BUDGET),
        ax=row,
        label="Error / budget",
        fraction=0.03,
        aspect=12 * rows,
        pad=0.02,
    )
    bar.set_ticks([0.01, 0.1, 1], labels=["0.01", "0.1", "1"])
    bar.minorticks_off()
    if causes:
        figure.legend(handles=list(causes.values()), loc="outside lower center", ncols=len(causes))
    caption = (
        "The worst error of the output and the three gradients against float64, over all seeds, in the "
        "precision of training and in float32. Blue is within what rounding allows."
    )
    return Plot("errors", "Error by layer and step", caption, figure)


def _over_steps(
    verdicts: list[Verdict], looks: Looks, metrics: dict[str, Callable[[Run], Series]]
) -> tuple[Figure, list[Axes]]:
    """A panel for each metric, with each arm's mean over seeds as a line, and their range as a band."""
    figure, row = style.panels(len(metrics), {verdict.label: looks[verdict.label] for verdict in verdicts})
    for axes, (title, series_of) in zip(row, metrics.items(), strict=True):
        axes.set(xlabel="Step", ylabel=title)
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        for place, verdict in enumerate(verdicts):
            series = list(map(series_of, [run for run in verdict.runs if run.finished] or verdict.runs))
            if not len(steps := np.unique(np.concatenate([own_steps for own_steps, _ in series]))):
                continue
            values = np.full((len(series), len(steps)), np.nan)
            for of_seed, (own_steps, own_values) in zip(values, series, strict=True):
                of_seed[np.searchsorted(steps, own_steps)] = own_values
            steps, values = _binned(steps, values, np.nanmean)
            _line(axes, steps, np.nanmean(values, axis=0), look := looks[verdict.label], place)
            if verdict.is_baseline or len(verdicts) <= _MOST_BANDS:
                low, high = np.nanmin(values, axis=0), np.nanmax(values, axis=0)
                axes.fill_between(steps, low, high, color=look["color"], alpha=0.15, linewidth=0)
    return figure, row


def _line(axes: Axes, steps: np.ndarray, values: np.ndarray, look: Look, place: int) -> None:
    """Arms take turns with their markers, so that equal curves all stay visible."""
    every = max(1, len(steps) // 3)
    axes.plot(steps, values, markevery=(place % every, every), markersize=3, **look)


def _binned(steps: np.ndarray, values: np.ndarray, reduce: Callable[..., Any]) -> Series:
    bins = np.array_split(np.arange(len(steps)), min(_POINTS, len(steps)))
    columns = [reduce(values[:, places], axis=1) for places in bins]
    return np.array([steps[places].mean() for places in bins]), np.stack(columns, axis=1)


def _series(rows: list[Row], metric: str) -> Series:
    return np.array([row["step"] for row in rows], int), np.array([row.get(metric) for row in rows], float)


def _budget_grid(runs: list[Run]) -> tuple[list[int], list[str], np.ndarray]:
    """The steps, the layers, and the most budget that any seed used in each. A fault is beyond it."""
    rows = [row for run in runs for row in run.probes]
    steps = sorted({row["step"] for row in rows})
    layers = list(dict.fromkeys(name for row in rows for name in row["sites"]))
    used = np.full((len(layers), len(steps)), np.nan)
    for row in rows:
        for layer, site in row["sites"].items():
            is_off = not site["finite"] or site["fault_kind"] or site.get("lost")
            found = site.get("budget_used") or 0, site.get("float32_budget_used") or 0, 2 * bool(is_off), 0.01
            cell = layers.index(layer), steps.index(row["step"])
            used[cell] = np.fmax(used[cell], max(found))
    return steps, layers, used
