# @package _global_
# DeiT-S for 300 epochs, without distillation.
#   vitmask train experiment=deit_small data.root=PATH trainer.devices=8
# Source: https://github.com/facebookresearch/deit
# Published: 79.9% top-1. We have not reproduced that accuracy.
# Deviations:
# - The rate changes with each step and not each epoch, and the cosine starts after the warm-up.
# - Repeated augmentation goes through a whole shuffle in three epochs; the source draws a third of a new one each epoch.
# - Erasing noise is clipped to the range of a pixel.
# - It trains in bf16 and not fp16, and keeps no EMA, which the published figure does not use.
defaults:
  - override /data: imagenet
  - override /augment: none

model:
  name: deit_small_patch16_224
  drop_path_rate: 0.1
data:
  batch_size: 1024
  crop_pct: 0.875
  interpolation: bicubic
augment:
  min_crop_area: 0.08
  flip: 0.5
  rand_augment: rand-m9-mstd0.5-inc1
  erase: 0.25
  mixup: 0.8
  cutmix: 1.0
  label_smoothing: 0.1
  repeats: 3
optim:
  lr: 1e-3
  min_lr: 1e-5
  weight_decay: 0.05
  warmup_epochs: 5
  clip_norm: null
trainer:
  max_epochs: 300
