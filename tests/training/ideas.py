"""Ideas that need more than one call, and a model written out by hand. Runs load them by path."""

import torch
import torch.nn.functional as F
from torch import nn


class ValueMix(nn.Module):
    """It also logs what it is told, as constant losses, and has a parameter that only a loss uses."""

    variant = True

    def __init__(self, site, inner, nan_at=-1):
        super().__init__()
        self.inner, self.share, self.nan_at = inner, 1 / site.count, nan_at
        self.aside = nn.Parameter(torch.ones(1))

    def forward(self, query, key, value, attn_mask=None, context=None):
        first, zero = context.shared.setdefault("value", value), value.new_zeros(())
        context.add_loss("drift", (value - first).square().mean())
        context.add_loss("aside", self.aside.square() + 0 * (zero + context.step - self.nan_at).abs().log())
        context.add_loss("step", zero + self.share * context.step)
        context.add_loss("progress", zero + self.share * context.progress)
        return self.inner(query, key, torch.lerp(value, first, zero + context.progress), attn_mask)


class OneKeyHead(nn.Module):
    whole_module = True

    def __init__(self, site):
        super().__init__()
        self.heads, self.query = site.heads, nn.Linear(site.dim, site.dim)
        self.key_value = nn.Linear(site.dim, 2 * site.head_dim)

    def forward(self, x, attn_mask=None, context=None):
        query = self.query(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        key, value = self.key_value(x)[:, None].chunk(2, -1)
        if context.site.index and torch.is_grad_enabled():
            context.add_loss("keys", context.progress * key.square().mean())
        attended = F.scaled_dot_product_attention(query, key, value, attn_mask, enable_gqa=True)
        return attended.transpose(1, 2).flatten(2)


class ByHand(nn.Module):
    def __init__(self, width=16, heads=2):
        super().__init__()
        self.heads, self.qkv = heads, nn.Linear(width, 3 * width)

    def forward(self, tokens):
        query, key, value = self.qkv(tokens).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        weights = (query @ key.mT * query.shape[-1] ** -0.5).softmax(-1)
        return (weights @ value).transpose(1, 2).flatten(2)


class PlainViT(nn.Module):
    """It states neither its grid nor its class token."""

    def __init__(self, num_classes, depth):
        super().__init__()
        self.embed, self.first = nn.Linear(3 * 7 * 7, 16), nn.Parameter(torch.randn(1, 1, 16))
        self.layers, self.head = nn.ModuleList(ByHand() for _ in range(depth)), nn.Linear(16, num_classes)

    def forward(self, images):
        tokens = self.embed(F.unfold(images, 7, stride=7).mT)
        tokens = torch.cat([self.first.expand(len(images), -1, -1), tokens], 1)
        for layer in self.layers:
            tokens = tokens + layer(tokens)
        return self.head(tokens[:, 0])


def convolutional(num_classes, depth):
    return nn.Sequential(nn.Conv2d(3, 4, 7, 7), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(64, num_classes))
