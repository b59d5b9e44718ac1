"""`masked_safe` for CPUs, in C that is compiled for the machine at hand on first use."""
