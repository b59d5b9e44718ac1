"""The command line. Commands import torch only when they need it, so `--help` and typos answer at once."""
