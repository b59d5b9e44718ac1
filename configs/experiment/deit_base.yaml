# @package _global_
# DeiT-B for 300 epochs, without distillation.
#   vitmask train experiment=deit_base data.root=PATH trainer.devices=8
# Source: https://github.com/facebookresearch/deit
# Published: 81.8% top-1. We have not reproduced that accuracy.
# Deviations: those in deit_small.yaml, whose recipe this shares.
defaults: [deit_small, _self_]

model:
  name: deit_base_patch16_224
