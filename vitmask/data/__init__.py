"""Images and labels. `sources` reads what is on disk, `pipeline` makes batches, and `shards` packs."""
