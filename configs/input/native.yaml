# Each image keeps its shape, and the batch is padded and masked.
name: native
mask_queries: false  # also mask padded queries, which leaves fully masked rows
max_patches: null  # null: as many as the model's square input has
