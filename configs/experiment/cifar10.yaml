# @package _global_
# cifar10_quick's ViT, made larger and trained for longer.
#   vitmask train experiment=cifar10 data.root=PATH
# docs/models.md has its score and its time.
defaults:
  - cifar10_quick
  - override /attention: masked_safe  # on a CPU, it is far faster than sdpa in bf16

model:
  stem_conv_channels: 64
  embed_dim: 96
  depth: 4
  num_heads: 6
  mlp_ratio: 0.25
  class_token: true
  global_pool: token
data:
  batch_size: 100
augment:
  pad: 2
  sizes: [16, 24, 24, 32, 32]
optim:
  lr: 4e-3
  fallback_lr_scale: 0.5
  weight_decay: 0.08
  warmup_epochs: 0.2
  lr_hold: 0.2
trainer:
  precision: bf16-if-native
  max_epochs: 15
  check_val_every_n_epoch: 5
