"""The benchmarks of scripts/benchmark.py. Each prints its figures and returns its ratios."""
