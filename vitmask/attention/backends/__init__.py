"""The backends that compute softmax attention: `sdpa`, `reference` and `masked_safe`."""
