"""From images to batches: order, cropping, augmentation, mixing, loading and normalising."""
