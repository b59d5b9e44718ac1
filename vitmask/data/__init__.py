"""Images: finding them, decoding them, and turning them into the batch of a given step."""
