# The run directory alone.
name: none
