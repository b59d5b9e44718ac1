# @package _global_
# Plain ViT-S/16 for 90 epochs.
#   vitmask train experiment=vit_s16 data.root=PATH trainer.devices=8
# Source: big_vision, configs/vit_s16_i1k.py (https://github.com/google-research/big_vision).
# Published: 76.5% top-1. We have not reproduced that accuracy.
# Deviations:
# - The main one: the random crop is torchvision's, which draws the area uniformly. TensorFlow's draws the height
#   uniformly, and so takes more small crops. With a linear head, https://github.com/EIFY/mup-vit measured 77.27%
#   with torchvision's and 76.94% with TensorFlow's.
# - It trains on the whole training set (112,603 steps); the source holds out 1%.
# - RandAugment is timm's, whose list has no Cutout and whose shifts are relative to the image.
# - Resizing is antialiased, and Adam's first moment is float32 and not bf16.
defaults:
  - override /data: imagenet
  - override /model: vit_small
  - override /augment: none

model:
  class_token: false
  global_pool: avg
  fc_norm: false  # the final norm comes before the mean
  act_layer: gelu_tanh
  positions: sincos
  pre_logits: true
  init: big_vision
data:
  batch_size: 1024
  crop_pct: 0.875
  interpolation: bilinear
  mean: [0.5, 0.5, 0.5]
  std: [0.5, 0.5, 0.5]
augment:
  min_crop_area: 0.05
  flip: 0.5
  rand_augment: rand-n2-m10-p1
  mixup: 0.2
optim:
  lr: 1e-3
  weight_decay: 0.1  # the source's 1e-4 is not multiplied by the peak rate, as torch's is
  warmup_steps: 10000
  clip_norm: 1.0
trainer:
  max_epochs: 90
