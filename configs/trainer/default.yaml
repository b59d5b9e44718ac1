accelerator: auto  # gpu or cpu
devices: null  # per node; null: 1, or as many as torchrun or srun started
num_nodes: null
precision: auto  # bf16-mixed on a GPU that has it, otherwise 32; or 16-mixed
tf32: false  # let a GPU round the inputs of float32 products to 10 bits
compile: false  # true, or the name of a torch.compile backend
max_epochs: 90
max_steps: null  # overrides max_epochs; the schedule spans whichever holds
accumulate_grad_batches: 1  # splits data.batch_size, and does not multiply it
val_check_interval: null  # in optimiser steps; null: an epoch, and at least 50
log_every_n_steps: null  # how often the host waits for results; null: 20 on a GPU, 1 on a CPU
