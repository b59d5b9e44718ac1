from vitmask.models.build import nudge_weights as nudge_weights  # FORWARD
