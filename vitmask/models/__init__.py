"""Models: building and initialising them, and loading and exporting their weights."""
