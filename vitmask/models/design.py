from vitmask.models.loading import choose_design as choose_design  # FORWARD
