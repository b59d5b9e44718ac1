"""Images and labels. An image's way to the model is `files`, `transforms`, `batches` and `loader`."""
