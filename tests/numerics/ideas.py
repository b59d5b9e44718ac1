"""Backends that share tensors, add losses or are whole modules, each with switchable faults."""

import torch
from torch import nn

from tests.numerics.faulty import scale_gradient
from vitmask import masked_softmax
from vitmask.attention import masked_safe


class ValueMix(nn.Module):
    variant = True

    def __init__(self, site, inner, fault="", half=False):
        super().__init__()
        self.inner, self.index, self.fault, self.half_too = inner, site.index, fault, half

    def forward(self, query, key, value, attn_mask=None, context=None):
        assert self.half_too or value.dtype.itemsize > 2
        if self.index == 0:
            context.shared["v"] = self.slipping("write", key if self.fault == "stores keys" else value)
        first = self.slipping("read", context.shared["v"])
        first = first.flip(0) if self.fault == "other image" and self.index else first
        target = first.detach() if self.fault == "no fault: a detached target" and self.index else first
        drift = self.slipping("loss", 1e-3 * (value - target).square().mean())
        drift = {"loss detached": drift.detach(), "loss doubled": 2 * drift}.get(self.fault, drift)
        context.add_loss("drift", drift)
        return self.inner(query, key, torch.lerp(value, first, 0.5 * context.progress), attn_mask)

    def slipping(self, fault, tensor):
        return scale_gradient(tensor, 1.05) if self.fault == fault else tensor


def plain_value_mix(query, key, value, attn_mask=None, context=None, name="v"):
    first = context.shared.setdefault(name, value)
    context.add_loss("drift", (value - first).square().mean() / 1000)
    weights = masked_softmax(query @ key.mT / query.shape[-1] ** 0.5, attn_mask)
    return weights @ (value + (first - value) * context.progress / 2)


class GroupedQueries(nn.Module):
    whole_module = True

    def __init__(self, site, fault="", half=False):
        super().__init__()
        self.width, self.fault, self.half_too = site.head_dim, fault, half
        self.query, self.out = nn.Linear(site.dim, site.dim), nn.Linear(site.dim, site.dim)
        self.key_value = nn.Linear(site.dim, site.heads * site.head_dim)

    def forward(self, x, attn_mask=None):
        assert self.half_too or x.dtype.itemsize > 2
        x = x + 1e-2 * x.mean(0) if self.fault == "batch leak" else x
        query, pairs = (
            layer(x).unflatten(-1, (-1, self.width)).transpose(1, 2) for layer in (self.query, self.key_value)
        )
        key, value = pairs.chunk(2, dim=1)
        key = scale_gradient(key, 1.1) if self.fault == "backward" else key
        mask = None if self.fault == "mask ignored" else attn_mask
        return self.out(self.attend(query, key, value, mask).transpose(1, 2).flatten(2))

    def attend(self, query, key, value, mask):
        return masked_safe(
            query, key, value, mask, scale=1.0 if self.fault == "scale" else None, enable_gqa=True
        )


class PlainGroupedQueries(GroupedQueries):
    def attend(self, query, key, value, mask):
        key, value = (tensor.repeat_interleave(2, dim=1) for tensor in (key, value))
        return masked_softmax(query @ key.mT / self.width**0.5, mask) @ value
