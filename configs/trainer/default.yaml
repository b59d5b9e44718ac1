# One device, and the rest as base.yaml has it.
