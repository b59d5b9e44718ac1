"""`watch`: probes, the NaN diagnosis and a run directory for any training loop."""
