# End the run once top-1 has not risen for some validations.
early_stopping:
  _target_: lightning.pytorch.callbacks.EarlyStopping
  monitor: val/top1
  mode: max
  patience: 3
