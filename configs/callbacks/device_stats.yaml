# Log the memory and load of the device.
device_stats:
  _target_: lightning.pytorch.callbacks.DeviceStatsMonitor
