from vitmask.data.index import cache_folder as cache_folder  # FORWARD
