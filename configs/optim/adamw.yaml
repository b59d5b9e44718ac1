# AdamW with the warm-up and clipping that ViTs usually need.
warmup_epochs: 5
clip_norm: 1.0
