defaults:
  - _self_
  - attention: sdpa
  - model: vit_micro
  - input: fixed
  - augment: none
  - optim: adamw
  - trainer: default
  - logger: wandb
  - data: sample  # after the groups above, because a data set may choose among them
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0

model:  # any other key goes to timm.create_model, such as model.drop_path_rate=0.1
  weights: null  # a Hub id, a weights file, a checkpoint or a run directory
  follow_weights: false  # take the architecture from the weights; turned on when you name no model
  use_ema: false  # load the averaged weights of a checkpoint
  new_head: false  # replace the loaded classifier even if it knows these classes
  num_classes: null  # null: that of the weights, or of the data
  positions: timm  # or sincos
  pre_logits: false  # a tanh layer before the classifier
  init: timm  # or big_vision
  norm_eps: null
  grad_checkpointing: false

data:
  root: null
  workers: null  # per device; null: a share of the cores on a GPU; none on a CPU or for the sample
  crop_pct: null  # these four, if null, follow the weights or the model
  interpolation: null
  mean: null
  std: null
  max_pixels: 100000000  # a larger image is refused before it is decoded
  max_unreadable: 0.01  # the share of training images that may be replaced; three always may

checkpoint:
  every_n_steps: null  # besides those before each validation and at a stop signal

probes:
  enabled: true
  every_n_steps: null  # null: a hundredth of the run, and at least 50

hydra:
  output_subdir: null  # run.json holds the config
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_${run_name:}
  sweep:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_sweep
    subdir: ${job_name:}
  job:
    chdir: false
  callbacks:
    sweep:
      _target_: vitmask.cli.sweep.SweepWatcher
