# Any other key goes to the optimiser, such as optim.betas=[0.9,0.95].
name: adamw  # any of timm.optim.list_optimizers()
lr: 1e-3
min_lr: 0.0
weight_decay: 0.05  # not on biases, norms, tokens or positions
warmup_epochs: 5
warmup_steps: null  # overrides warmup_epochs
clip_norm: 1.0
layer_decay: null
ema_decay: null
