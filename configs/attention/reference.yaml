# The textbook formula, hazards included.
name: reference
upcast: false  # compute in float32
