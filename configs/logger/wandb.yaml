# Online if you are logged in, otherwise offline.
name: wandb
project: null  # null: WANDB_PROJECT, or vitmask
entity: null
group: null  # null: the sweep, or for a single run its model and data
