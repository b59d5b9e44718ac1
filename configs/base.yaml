# Every key, with its default. The groups beside this file change only what their choice is about.
seed: 0
from_run: null  # a run directory, whose config and checkpoint this run starts from

attention:  # a key that is not listed here goes to the backend
  name: sdpa  # or a stack such as rope+gated, in which the left one wraps the right one
  fn: null  # with attention=custom: pkg.module.name or path/file.py:name, or a stack that holds one
  label: null  # its name in reports; null: the backend's
  sites: null  # indices or patterns, such as [-2,-1] or ["blocks.1*"]; the other sites keep sdpa
  variant: null  # true: it is meant to differ from softmax attention
  reference: null  # FILE:NAME of a plain implementation that defines what is right

model:  # any other key goes to timm.create_model or to _target_, such as model.drop_path_rate=0.1
  name: vit_micro
  _target_: null  # your own model: pkg.module.name or path/file.py:name
  weights: null  # a Hub id, a weights file, a checkpoint or a run directory
  follow_weights: false  # take the architecture from the weights; turned on when you name no model
  use_ema: false  # load the averaged weights of a checkpoint
  new_head: false  # replace the loaded classifier even if it knows these classes
  num_classes: null  # null: that of the weights, or of the data
  positions: timm  # or sincos
  pre_logits: false  # a tanh layer before the classifier
  whitening_stem: false  # embed patches of the image after fixed whitening filters and a ReLU
  stem_conv_channels: null  # with that, the width of a pooled convolution between the filters and the embedding
  init: timm  # or big_vision, or mimetic
  norm_eps: null
  grad_checkpointing: false
  freeze: null  # patterns of the parameters that do not train, such as ["blocks.*"]

data:  # with _target_, any other key goes to it
  name: sample
  _target_: null  # your own function, which returns a training and a validation Dataset
  root: null
  val_split: null  # the folder to validate on; null: val, or else test, or else a tenth of the training images
  val_fraction: null  # validate on this share of each class of the training images, chosen by subset_seed
  sample_val_images: null  # validate on the first N of the sample's 10,000; runs of version 0.2 have 1000
  label_column: null  # the column of a label file that holds the class; null: the only one that can
  classes: null  # the first N classes, or a list of them
  classes_are_indices: false  # true: numeric class names are the indices of the loaded head's outputs
  train_fraction: 1.0  # the share of each class to train on
  subset_seed: 0  # chooses that share; it is apart from `seed`, so that all seeds see the same images
  batch_size: 120  # images per optimiser step, over all devices
  workers: null  # per device; null: its cores but one on a GPU; none on a CPU or for the sample
  image_size: null  # these five, if null, follow the weights or the model
  crop_pct: null
  interpolation: null
  mean: null
  std: null
  exif_orientation: null  # turn images upright; null: all but ImageNet's own under data=imagenet
  white_level: null  # of images with more than 8 bits, such as 4095; null: what holds the brightest of all
  legacy_reading: false  # read images, labels and splits as 0.2 did, which its stored runs need
  max_pixels: 100000000  # a larger image is refused before it is decoded
  max_unreadable: 0.01  # the share of training images that may be replaced; three always may

input:
  name: fixed
  mask_queries: false  # with native: also mask padded queries, which leaves fully masked rows
  max_patches: null  # with native; null: as many as the model's square input has

augment:
  min_crop_area: null  # random resized crop; null: the evaluation crop
  pad: 0  # pad-and-crop: shift the image by up to this many pixels, and fill with black
  flip: 0.0
  rand_augment: null  # a timm policy, such as rand-m9-mstd0.5-inc1
  on_device: false  # the device carries out RandAugment, which spares the host and changes pixels a little
  erase: 0.0
  mixup: 0.0  # with both, each step draws one of the two
  cutmix: 0.0
  label_smoothing: 0.0
  sizes: null  # such as [16,24,32]: train at each short side in turn, for an equal share of the steps
  repeats: 1  # differently augmented copies of each image in a batch

optim:  # any other key goes to the optimiser, such as optim.betas=[0.9,0.95]
  name: adamw  # any of timm.optim.list_optimizers()
  lr: 1.0e-3
  min_lr: 0.0
  lr_shape: cosine  # of its fall to min_lr; or linear
  lr_hold: 0.0  # the share of the steps after the warm-up for which it stays at its peak
  weight_decay: 0.05  # not on biases, norms, tokens or positions
  warmup_epochs: 0.0
  warmup_steps: null  # overrides warmup_epochs
  clip_norm: null
  layer_decay: null
  ema_decay: null

trainer:
  accelerator: auto  # gpu, cpu, or mps on a Mac
  devices: null  # per node; null: 1, or as many as torchrun or srun started
  num_nodes: null
  strategy: auto  # or ddp
  precision: auto  # bf16-mixed on a GPU that has it, otherwise 32; bf16-if-native counts CPUs too; or 16-mixed
  tf32: false  # let a GPU round the inputs of float32 products to 10 bits
  compile: false  # true, or the name of a torch.compile backend
  max_epochs: 90
  max_steps: null  # overrides max_epochs; the schedule spans whichever holds
  accumulate_grad_batches: 1  # splits data.batch_size, and does not multiply it
  val_check_interval: null  # optimiser steps, or a share of an epoch; null: an epoch
  min_val_interval: 50  # and with null, at least this many steps
  log_every_n_steps: null  # how often the host waits for results; null: 20 on a GPU, 1 on a CPU
  # The rest have Lightning's meanings, with data.batch_size images as a batch.
  check_val_every_n_epoch: null
  limit_train_batches: null
  limit_val_batches: null
  fast_dev_run: false
  min_epochs: null
  min_steps: null
  max_time: null  # DD:HH:MM:SS
  num_sanity_val_steps: 0
  profiler: null  # simple, advanced, pytorch, or a _target_
  deterministic: null
  benchmark: null
  detect_anomaly: false
  sync_batchnorm: false
  enable_model_summary: false
  enable_progress_bar: true

checkpoint:
  every_n_steps: null  # besides those before each validation and at a stop signal
  keep_last: 0  # how many of the latest to keep as step-N.ckpt, beside last.ckpt
  monitor: val/top1  # best.ckpt is from the validation with its best value; null: keep none
  mode: auto  # min or max; auto: min if the name holds "loss" or "error"
  trust_pickles: false  # resume a run from elsewhere even if its callbacks' state could run code

probes:
  enabled: true
  every_n_steps: null  # null: a hundredth of the run, and at least 50

sweep:  # with -m
  parallel: null  # jobs side by side: a number, or auto; null: on a CPU, as many as are sure to fit
  max_seeds: null  # add seeds until every outcome is settled, or there are this many
  margin: 0.5  # the points of top-1 that count as no difference

logger:  # NAME._target_ adds a Lightning logger; with _target_ itself, the other keys go to that one
  name: none  # wandb turns the W&B mirror on
  _target_: null
  project: null  # null: WANDB_PROJECT, or vitmask
  entity: null
  group: null  # null: WANDB_RUN_GROUP, the sweep, or for a single run its model and data

callbacks: {}  # NAME._target_ is a Lightning callback, and NAME's other keys go to it
