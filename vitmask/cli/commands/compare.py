"""`vitmask compare`"""

from pathlib import Path

from vitmask.comparison.publishing import publish
from vitmask.comparison.report import write_report
from vitmask.comparison.tables import print_verdicts
from vitmask.comparison.verdicts import Comparison, compare
from vitmask.errors import RunError
from vitmask.terminal import say, warn


def run(dirs: list[Path], baseline: str | None, out: Path | None, margin: float, wandb: bool) -> int:
    _present(
        compare(dirs, baseline, margin), out or (dirs[0] if len(dirs) == 1 else Path("comparison")), wandb
    )
    return 0


def after_sweep(directory: Path) -> None:
    try:
        comparison = compare([directory])
    except RunError as error:
        warn(f"The sweep has no comparison. {error}")
        return
    _present(
        comparison, directory, comparison.verdicts[0].runs[0].record["config"]["logger"]["name"] == "wandb"
    )


def _present(comparison: Comparison, folder: Path, wandb: bool) -> None:
    print_verdicts(comparison)
    plots = write_report(comparison, folder)
    say(f"Report: {folder / 'report.html'}", "bold")
    if wandb:
        try:
            publish(comparison, plots, folder)
        except Exception as error:
            warn(f"W&B did not get the comparison ({error}). `vitmask compare --wandb` tries again.")
