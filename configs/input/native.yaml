# Each image keeps its shape, and the batch is padded and masked.
name: native
