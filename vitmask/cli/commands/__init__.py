"""One module for each command, each with a `run` that returns the exit code."""
