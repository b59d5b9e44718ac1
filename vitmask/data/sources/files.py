from vitmask.data.files import open_files as open_files  # FORWARD
