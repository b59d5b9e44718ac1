"""The CPU kernel of `masked_safe`. It is C, from attention.c on, which launch.py compiles and calls."""
