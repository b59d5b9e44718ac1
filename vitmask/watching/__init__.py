"""`watch`: probes, the NaN diagnosis and a run directory for any training loop."""

from vitmask.watching.run import WatchedRun, watch

__all__ = ["WatchedRun", "watch"]
