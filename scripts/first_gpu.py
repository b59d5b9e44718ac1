"""Try vitmask on a GPU: checks, probes, speed, tile sizes and short training runs. `make gpu` runs this."""

import argparse
import os
import signal
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))  # it runs from a checkout that is not installed


def main() -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("outputs/gpu.json"), help="default: %(default)s")
    parser.add_argument("--minutes", type=float, default=9, help="the time for all steps; default: 9")
    parser.add_argument("--jobs", type=int, help="untimed steps side by side; default: by cores and memory")
    parser.add_argument("--only", nargs="+", default=[], metavar="TEXT", help="steps whose name holds one")
    parser.add_argument("--backends", nargs="+", metavar="NAME", help="default: every backend and variant")
    parser.add_argument("--cpu", action="store_true", help="rehearse on the CPU, at tiny sizes")
    options = parser.parse_args()
    if not 0 < options.minutes < 10_000 or (options.jobs is not None and options.jobs < 1):
        parser.error("--minutes and --jobs must be positive, and --minutes under 10,000.")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    if options.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""

    import torch
    from gpu.backends import BACKENDS
    from gpu.machine import affordable_jobs, describe
    from gpu.plan import phases
    from gpu.report import Report
    from gpu.steps import preload, run_steps

    if not options.cpu and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no CUDA device. To rehearse without one, pass --cpu.")
    if unknown := set(options.backends or ()) - BACKENDS.keys():
        parser.error(f"Unknown backends {sorted(unknown)}. Choose from {', '.join(BACKENDS)}.")
    plan = phases(options.backends or list(BACKENDS), options.only, on_gpu=not options.cpu)
    if not any(phase.steps for phase in plan):
        parser.error("--only matches no step. Try check, probes, speed, tiles, train or tests.")
    report = Report(options.out, describe())
    try:
        report.save()
    except OSError as error:
        parser.error(f"Cannot write {options.out}: {error}. Choose another file with --out.")

    # A fork is safe only before CUDA starts, and only torch itself is known not to start it.
    preload("torch", *(["torch._dynamo"] if options.cpu else []))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for phase in plan:
            jobs = 1 if phase.is_timed else options.jobs or affordable_jobs()
            for result in run_steps(phase.steps, jobs, started + phase.ends_at * 60 * options.minutes):
                print(f"{time.monotonic() - started:4.0f} s  {result.step}: {result.status}", file=sys.stderr)
                if phase.is_reported:
                    report.add(result)
        report.finish(time.monotonic() - started)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
    print(f"\n{report.table()}\n\nEvery figure and log is in {options.out}.")
    return 0 if report.ok else 1


if __name__ == "__main__":
    sys.exit(main())
