# @package _global_
# 6,000 training and 10,000 validation images of Fashion-MNIST, with a recipe that takes seconds.
data:
  name: sample
optim:
  lr: 2e-3
  warmup_epochs: 0.5
augment:
  label_smoothing: 0.1
trainer:
  max_epochs: 6
  min_val_interval: 150  # a validation costs as much as 30 steps
