# None beyond vitmask's own.
