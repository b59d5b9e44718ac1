"""Devices, ranks and signals, and starting and supervising the processes of a job."""
