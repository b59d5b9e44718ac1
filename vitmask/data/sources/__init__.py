"""What is on disk: finding a data set's images and labels, and reading one image."""
