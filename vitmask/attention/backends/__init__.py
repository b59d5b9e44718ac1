"""The backends that compute softmax attention, `sdpa`, `reference` and `masked_safe`, and torch's `flex`."""
