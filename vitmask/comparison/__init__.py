"""Verdicts, statistics and reports, from run directories alone."""

DEFAULT_MARGIN = 0.5  # top-1 points that count as no difference
