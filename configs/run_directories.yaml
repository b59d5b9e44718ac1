# Where Hydra puts runs and sweeps, and what it calls them.
hydra:
  output_subdir: null  # run.json holds the config
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_${run_name:}
  sweep:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_sweep
    subdir: ${job_name:}
  job:
    chdir: false
