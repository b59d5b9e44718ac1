"""The commands. Each imports what it needs when it runs, so that `--help` and mistakes answer at once."""
