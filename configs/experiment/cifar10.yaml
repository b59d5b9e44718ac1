# @package _global_
# cifar10_quick's ViT, made larger and trained for longer.
#   vitmask train experiment=cifar10 data.root=PATH
# docs/models.md has its score and its time.
defaults: [cifar10_quick, _self_]

model:
  embed_dim: 96
  depth: 4
  num_heads: 3
  mlp_ratio: 0.25
data:
  batch_size: 125
augment:
  pad: 2
  sizes: [16, 24, 24, 32, 32]
optim:
  lr: 6e-3
  fallback_lr_scale: 0.5
  warmup_epochs: 0.2
  lr_hold: 0.2
trainer:
  max_epochs: 16
  check_val_every_n_epoch: 4
