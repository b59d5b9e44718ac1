"""timm models: building them, initialising them and loading their weights."""
