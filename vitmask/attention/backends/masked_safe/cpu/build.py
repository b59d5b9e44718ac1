from vitmask.attention.backends.masked_safe.cpu.launch import library as library  # FORWARD
