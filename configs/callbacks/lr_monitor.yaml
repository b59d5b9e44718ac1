# Log the rate of each parameter group, as layer decay sets it.
lr_monitor:
  _target_: lightning.pytorch.callbacks.LearningRateMonitor
  logging_interval: step
