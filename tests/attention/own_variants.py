"""Variants as users write them, right and wrong. Runs load them by path."""

import torch
from torch import nn

from vitmask import Site, masked_softmax


class Tempered(nn.Module):
    def __init__(self, site: Site, start: float = 1.0):
        super().__init__()
        self.temperature = nn.Parameter(torch.full((site.heads, 1, 1), start) + 0.01 * torch.rand(1))

    def forward(self, query, key, value, attn_mask=None, context=None):
        scores = query @ key.mT * query.shape[-1] ** -0.5
        return masked_softmax(scores / self.temperature, attn_mask) @ value


def tempered(query, key, value, attn_mask=None, temperature=None):
    return masked_softmax(query @ key.mT / temperature / query.shape[-1] ** 0.5, attn_mask) @ value


class Multiplied(Tempered):
    def forward(self, query, key, value, attn_mask=None):
        return masked_softmax(query @ key.mT * query.shape[-1] ** -0.5 * self.temperature, attn_mask) @ value


class Detached(Tempered):
    def forward(self, query, key, value, attn_mask=None):
        return tempered(query, key, value, attn_mask, self.temperature.detach())


class WithoutSite(nn.Module):
    def __init__(self, start=1.0):
        super().__init__()


class WrongHeads(Tempered):
    def __init__(self, site):
        super().__init__(Site("", 0, 1, site.heads + 1, 1, 1))


def capped(query, key, value, attn_mask=None, cap=2.0, axis=-1):
    scores = cap * torch.tanh(query @ key.mT * query.shape[-1] ** -0.5 / cap)
    return masked_softmax(scores, attn_mask, axis) @ value


def plainly_capped(query, key, value, attn_mask=None, cap=2.0):
    return capped(query, key, value, attn_mask, cap)


def squared(query, key, value):
    return (masked_softmax(query @ key.mT, None) @ value).square()


def with_own_keys(query, key, value, sites=0, variant="", reference=0.0):
    assert (sites, variant, reference) == (3, "b", 0.5)
    return masked_softmax(query @ key.mT * query.shape[-1] ** -0.5, None) @ value


_GAIN = nn.Parameter(torch.ones(()))


def with_a_global(query, key, value):
    return masked_softmax(query @ key.mT * _GAIN, None) @ value


def alibi(score, batch, head, q_idx, kv_idx):
    return score - (q_idx - kv_idx).abs() * 0.1 * (head + 1)


def nearby(batch, head, q_idx, kv_idx):
    return (q_idx - kv_idx).abs() <= 3 + batch


shared = Tempered(Site("", 0, 1, 4, 16, 64))


class InPlace(Tempered):
    def forward(self, query, key, value):
        return (query @ key.mT).softmax(-1).mul_(self.temperature) @ value
