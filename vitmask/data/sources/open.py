from vitmask.data.factory import open_dataset as open_dataset  # FORWARD
