# @package _global_
# Does the textbook formula change a bf16 run? A high learning rate grows the scores, as long training does.
#   vitmask train experiment=bf16_question
# docs/precision.md has what it showed.
optim:
  lr: 2e-2
trainer:
  precision: bf16-mixed
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      attention: sdpa,reference,reference_upcast,masked_safe,control
      seed: 0,1,2
