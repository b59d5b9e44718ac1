"""A job's processes: the devices and cores that they get, and how they start, talk and stop together."""
