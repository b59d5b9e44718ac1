"""`python train.py ARGS` is `vitmask train ARGS`."""

import sys

from vitmask.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
