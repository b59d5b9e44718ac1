# Lightning's progress bar, in place of ours.
rich_progress_bar:
  _target_: lightning.pytorch.callbacks.RichProgressBar
