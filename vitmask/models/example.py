from vitmask.models.build import example_model as example_model  # FORWARD
