"""`vitmask compare`"""

from pathlib import Path

from vitmask.comparison.publishing import logger_of, publish
from vitmask.comparison.report import write_report
from vitmask.comparison.tables import print_verdicts
from vitmask.comparison.verdicts import Comparison, compare
from vitmask.terminal import say, warn


def run(
    dirs: list[Path],
    baseline: str | None,
    out: Path | None,
    margin: float | None,
    wandb: bool,
    best_of: str | None = None,
) -> int:
    folder = out or (dirs[0] if len(dirs) == 1 else Path("comparison"))
    _present(compare(dirs, baseline, margin, best_of), folder, wandb)
    return 0


def present_sweep(comparison: Comparison, directory: Path) -> None:
    _present(comparison, directory, logger_of(comparison).get("name") == "wandb")


def _present(comparison: Comparison, folder: Path, wandb: bool) -> None:
    print_verdicts(comparison)
    plots = write_report(comparison, folder)
    say(f"Report: {folder / 'report.html'}", "bold")
    if wandb:
        try:
            publish(comparison, plots, folder)
        except Exception as error:
            warn(f"W&B did not get the comparison ({error}). `vitmask compare --wandb` tries again.")
