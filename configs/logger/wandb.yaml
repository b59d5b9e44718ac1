# Online if you are logged in, otherwise offline.
name: wandb
