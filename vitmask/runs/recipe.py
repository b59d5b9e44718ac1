from vitmask.runs.resuming import recipe_of as recipe_of  # FORWARD
