# @package _global_
# DeiT-Ti for 300 epochs, without distillation.
#   vitmask train experiment=deit_tiny data.root=PATH trainer.devices=8
# Source: https://github.com/facebookresearch/deit
# Published: 72.2% top-1. We have not reproduced that accuracy.
# Deviations: those in deit_small.yaml, whose recipe this shares.
defaults: [deit_small, _self_]

model:
  name: deit_tiny_patch16_224
