"""The run directory, which is the source of truth, and its mirror in W&B."""
