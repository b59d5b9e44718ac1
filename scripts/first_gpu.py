"""Try vitmask on a GPU: short training runs, probes, checks and speed. `make gpu` runs this."""

import argparse
import json
import multiprocessing
import os
import signal
import sys
import time
from collections import Counter
from dataclasses import asdict, dataclass, field
from itertools import accumulate
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))  # it runs from a checkout that is not installed


from gpu.steps import STATUSES, Result, Row, run_steps

from vitmask.atomic import atomic_write

FORMAT_VERSION = 1
_BAD = STATUSES[STATUSES.index("FAIL") :]


@dataclass
class Report:
    """The results as one JSON file, which is rewritten after every step, and as a Markdown table."""

    path: Path
    machine: dict[str, str]
    results: list[Result] = field(default_factory=list)
    seconds: int | None = None  # until every step has had its turn

    @property
    def rows(self) -> list[Row]:
        """Every row, in the order of their steps' names."""
        return [row for result in sorted(self.results, key=lambda result: result.step) for row in result.rows]

    @property
    def ok(self) -> bool:
        return self.seconds is not None and not any(row.status in _BAD for row in self.rows)

    def save(self) -> None:
        head = {"format_version": FORMAT_VERSION, "ok": self.ok, "seconds": self.seconds}
        content = head | {"machine": self.machine, "steps": [asdict(result) for result in self.results]}
        strict = json.loads(json.dumps(content), parse_constant=str)  # JSON has no NaN
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(self.path) as file:
            file.write(json.dumps(strict, indent=1).encode())

    def table(self) -> str:
        counts = Counter(row.status for row in self.rows)
        summary = ", ".join(f"{counts[status]} {status}" for status in reversed(STATUSES) if counts[status])
        ending = "interrupted" if self.seconds is None else f"in {self.seconds} s"
        width = max((len(row.name) for row in self.rows), default=4)
        rows = sorted(self.rows, key=lambda row: row.status not in _BAD)
        return "\n".join(
            [
                f"{'OK' if self.ok else 'NOT OK'}: {summary or 'nothing ran'}; {ending}.",
                "",
                ", ".join(f"{name} {value}" for name, value in self.machine.items()),
                "",
                f"| {'Step':{width}} | Result  | Detail |",
                f"|{'-' * (width + 2)}|---------|--------|",
                *(f"| {row.name:{width}} | {row.status:7} | {_cell(row.detail)} |" for row in rows),
            ]
        )


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", r"\|").replace("<", r"\<")


def main() -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("outputs/gpu.json"), help="default: %(default)s")
    parser.add_argument("--all", action="store_true", help="also every variant, option, dtype and tile size")
    parser.add_argument("--minutes", type=float, help="the time for all steps; default: 5, or 30 with --all")
    parser.add_argument("--jobs", type=int, help="untimed steps side by side; default: by cores and memory")
    parser.add_argument(
        "--only", nargs="+", default=[], metavar="TEXT", help="of all steps, those whose name holds one"
    )
    parser.add_argument(
        "--backends", nargs="+", metavar="NAME", help="default: sdpa and masked_safe, or with --all every one"
    )
    parser.add_argument("--cpu", action="store_true", help="rehearse on the CPU, at tiny sizes")
    options = parser.parse_args()
    everything = options.all or bool(options.only)
    minutes = (30 if everything else 5) if options.minutes is None else options.minutes
    if not 0 < minutes < 10_000 or (options.jobs is not None and options.jobs < 1):
        parser.error("--minutes and --jobs must be positive, and --minutes under 10,000.")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    if options.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""

    import torch
    from gpu.model import BACKENDS
    from gpu.plan import FIRST_BACKENDS, affordable_jobs, describe, phases

    if not options.cpu and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no CUDA device. To rehearse without one, pass --cpu.")
    if unknown := set(options.backends or ()) - BACKENDS.keys():
        parser.error(f"Unknown backends {sorted(unknown)}. Choose from {', '.join(BACKENDS)}.")
    backends = options.backends or (list(BACKENDS) if everything else FIRST_BACKENDS)
    if not (plan := phases(backends, options.only, everything=everything)):
        parser.error("--only matches no step. Try check, probes, speed, tiles, train or tests.")
    report = Report(options.out, describe())
    try:
        report.save()
    except OSError as error:
        parser.error(f"Cannot write {options.out}: {error}. Choose another file with --out.")

    # A fork is safe only before CUDA starts, and only torch itself is known not to start it.
    multiprocessing.set_forkserver_preload(["torch", *(["torch._dynamo"] if options.cpu else [])])
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for phase, share in zip(plan, accumulate(phase.minutes for phase in plan), strict=True):
            deadline = started + 60 * minutes * share / sum(phase.minutes for phase in plan)
            reported = {step.name for step in phase.steps if step.is_reported}
            jobs = 1 if phase.is_timed else options.jobs or affordable_jobs()
            for result in run_steps(phase.steps, jobs, deadline):
                print(f"{time.monotonic() - started:4.0f} s  {result.step}: {result.status}", file=sys.stderr)
                if result.step in reported:
                    report.results.append(result)
                    report.save()
        report.seconds = round(time.monotonic() - started)
        report.save()
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
    print(f"\n{report.table()}\n\nEvery figure and log is in {options.out}.")
    return 0 if report.ok else 1


if __name__ == "__main__":
    sys.exit(main())
