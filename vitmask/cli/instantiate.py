from vitmask.cli.compose import instantiate as instantiate  # FORWARD
