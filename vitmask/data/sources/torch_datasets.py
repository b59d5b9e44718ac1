from vitmask.data.torch_datasets import seeded as seeded  # FORWARD
