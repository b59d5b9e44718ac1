"""Attention functions with one known fault each."""

import torch


def wrong_key_gradient(query, key, value):
    """The output is right, and the key's gradient is 1% too large."""
    key = 1.01 * key - 0.01 * key.detach()
    return (query @ key.mT * query.shape[-1] ** -0.5).softmax(-1) @ value


def detached_variant(query, key, value):
    return torch.sigmoid(query @ key.detach().mT) @ value
