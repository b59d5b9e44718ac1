from vitmask.attention.sites import BACKEND, is_in_backend  # FORWARD
