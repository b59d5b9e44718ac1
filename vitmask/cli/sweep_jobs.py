"""A sweep's jobs, as Hydra hands them over: each is run at once, or kept to run side by side."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from vitmask.cli.compose import output_dir, settings_of
from vitmask.cli.importing import import_for_good
from vitmask.cli.overrides import CommandLine, as_typed
from vitmask.cli.sweep import Sweep, SweepWatcher, title_of
from vitmask.distributed.launchers import refuse_sweep_under_launcher
from vitmask.errors import RunError, VitmaskError
from vitmask.failures import Failure
from vitmask.runs.commands import key_of
from vitmask.runs.directory import Record, RunDirectory
from vitmask.settings import Settings, SweepSettings
from vitmask.terminal import report, say, warn

if TYPE_CHECKING:
    from vitmask.cli.parallel import WaitingJob
    from vitmask.distributed.slots import Slot

SWEEP_KEYS = {"sweep.parallel", "sweep.max_seeds"}


class JobFailed(VitmaskError):
    """Its cause has been shown. Hydra runs a sweep's other jobs, and then raises it again."""


class SweepJobs:
    """The jobs of one command, over all the rounds of its sweep."""

    def __init__(self) -> None:
        self.failures: list[str] = []
        self._waiting: list[WaitingJob] = []
        self._slots: list[Slot] | None = None  # chosen once, so that every round has the same threads

    def take(self, line: CommandLine, config: DictConfig) -> float | None:
        """Returns the final top-1 of a job that has run."""
        hydra, path, sweep = HydraConfig.get(), output_dir(), SweepWatcher.latest
        is_here = sweep is not None and sweep.launches_here
        if is_here:
            refuse_sweep_under_launcher()  # an experiment file can make it a sweep without -m
        side_by_side = sweep is not None and is_here and sweep.is_grid and _settings(sweep).parallel != 1
        if not side_by_side:
            say(f"\nJob {hydra.job.num + 1}: {path.name}", "bold")
        stub = {"kind": "train", "backend": title_of(config), "config": OmegaConf.to_container(config)}
        with _failure_recorded(path, stub):
            settings = _in_group(settings_of(config), path.absolute().parent.name)
        overrides = [as_typed(part) for part in hydra.overrides.task if key_of(part) not in SWEEP_KEYS]
        run = partial(_run, settings, path, ["vitmask", "train", *overrides, *line.config_sources()], stub)
        if side_by_side:
            self._waiting.append(
                import_for_good("vitmask.cli.parallel").WaitingJob(path, settings.trainer, run)
            )
            return None
        run()
        return top1_of(path)

    def run_waiting(self, sweep: Sweep) -> None:
        jobs, self._waiting, parallel = self._waiting, [], _settings(sweep).parallel
        if parallel != 1 and not (sweep.launches_here and sweep.is_grid):
            warn("sweep.parallel did nothing: with this launcher or sweeper, Hydra decides what runs when.")
        if not jobs:
            return
        from vitmask.cli.parallel import run_side_by_side
        from vitmask.distributed.slots import find_slots

        if self._slots is None:
            self._slots = find_slots([job.trainer for job in jobs], None if parallel == "auto" else parallel)
            if parallel != "auto" and len(self._slots) < min(parallel, len(jobs)):
                warn(f"This machine has room for {len(self._slots)} such job(s) at a time, not {parallel}.")
        if len(self._slots) == 1:
            self._run_in_turn(jobs)
            return
        logs = sweep.directory / "logs"
        say(f"{len(jobs)} jobs, {len(self._slots)} at a time on {self._slots[0]} each. Their output: {logs}")
        _prepare_for_forks(on_cpu=not self._slots[0].gpus)
        self.failures += run_side_by_side(jobs, self._slots, logs)

    def max_seeds(self, sweep: Sweep) -> int | None:
        if (most := _settings(sweep).max_seeds) and not sweep.is_grid:
            warn("sweep.max_seeds did nothing: this sweeper chooses its own jobs.")
        return most if sweep.is_grid else None

    def _run_in_turn(self, jobs: "list[WaitingJob]") -> None:
        for number, job in enumerate(jobs, start=1):
            say(f"\nJob {number}: {job.path.name}", "bold")
            try:
                with chdir(job.cwd):
                    job.run()
            except JobFailed as failure:
                self.failures.append(str(failure))


def top1_of(path: Path) -> float | None:
    """None without a validation, and on the other ranks of a launcher, which may not see the directory."""
    run = RunDirectory(path)
    return run.read().get("result", {}).get("val/top1") if run.record_file.exists() else None


def _prepare_for_forks(*, on_cpu: bool) -> None:
    """Do once what every job would repeat. The C kernel compiles on a core that the imports leave idle."""
    from vitmask.attention.backends.masked_safe.cpu.build import library

    with ThreadPoolExecutor() as pool:
        if on_cpu:
            pool.submit(library, "fma")  # if it fails, a job that needs it tries again and says why
        for module in ("vitmask.cli.launch", "vitmask.training.train"):
            import_for_good(module)


def _settings(sweep: Sweep) -> SweepSettings:
    return SweepSettings.parse(sweep.settings)


def _in_group(settings: Settings, name: str) -> Settings:
    """A sweep's runs share a W&B group, unless the user has named one."""
    if settings.logger.group or (settings.logger.target and not settings.logger.mirrors_to_wandb):
        return settings
    logger = settings.logger.model_copy(update={"group": os.environ.get("WANDB_RUN_GROUP") or name})
    return settings.model_copy(update={"logger": logger})


def _run(settings: Settings, path: Path, command: list[str], stub: Record) -> None:
    with _failure_recorded(path, stub):
        import_for_good("vitmask.cli.launch").launch("train", settings, path, command, isolate=True)


@contextmanager
def _failure_recorded(path: Path, stub: Record) -> Iterator[None]:
    """So that the comparison has a row for a job that failed before it had a run.json."""
    try:
        yield
    except Exception as error:
        failure, run = Failure.of(error), RunDirectory(path)
        report(failure.message, failure.traceback)
        with suppress(RunError, OSError), run.locked():
            if not run.record_file.exists() and not run.metrics.path.exists():
                run.write({"status": "failed", "error": failure.message} | stub)
        raise JobFailed(f"{path}. {failure.message.splitlines()[0]}") from None
