# @package _global_
# Fine-tune ViT-B/16 on your classes. The head is replaced unless it knows them already.
#   vitmask train experiment=finetune data.root=PATH
# Source: the transfer recipe of https://github.com/google-research/vision_transformer
# Published: 84.5% top-1 on ImageNet, from ImageNet-21k weights at 384 px. We have not reproduced that accuracy.
# Deviations:
# - It starts from weights that are already tuned on ImageNet, and stays at 224 px (model.img_size=384 resizes).
# - It runs 8 epochs with half an epoch of warm-up; on ImageNet the source runs 20,000 steps, with 500 of warm-up.
# - The momentum is float32 and not bf16.
# - A new head starts from timm's initialisation and not from zero.
defaults:
  - override /data: imagenet
  - override /model: vit_base
  - override /augment: none

model:
  weights: google/vit-base-patch16-224
data:
  batch_size: 512
augment:
  min_crop_area: 0.05
  flip: 0.5
optim:
  name: momentum
  lr: 0.03
  weight_decay: 0.0
  warmup_epochs: 0.5
  clip_norm: 1.0
trainer:
  max_epochs: 8
