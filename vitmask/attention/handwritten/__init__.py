"""Attention that is written out by hand, caught as an SDPA call. `chains` says how."""
