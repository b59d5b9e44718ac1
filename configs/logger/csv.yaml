# csv/metrics.csv in the run directory.
csv:
  _target_: lightning.pytorch.loggers.CSVLogger
  name: csv
  version: ""
