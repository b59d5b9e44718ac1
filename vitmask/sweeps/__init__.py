"""A sweep: its jobs, running them in turn or side by side, and adding seeds until its outcomes settle."""
