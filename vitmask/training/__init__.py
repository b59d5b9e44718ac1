"""Training and evaluation on Lightning. `job.train` reads top to bottom and leads to the rest."""
