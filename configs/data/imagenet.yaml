# @package _global_
# ImageNet, or any data laid out like it, at data.root. For a published recipe, add experiment=...
defaults:
  - override /model: vit_small
  - override /augment: standard

data:
  name: imagenet
  batch_size: 256
optim:
  lr: 5e-4
