"""Small ViTs for the tests of `diff_models`, and the same network written in other ways."""

import timm
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models import VisionTransformer

IMAGES = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def vit(**options):
    return VisionTransformer(16, 4, 2, 4, 32, 64, **{"num_classes": 10, "attention_dropout": 0.1} | options)


def timm_vit(**options):
    shape = {"img_size": 16, "patch_size": 4, "depth": 2, "num_heads": 4, "embed_dim": 32, "mlp_ratio": 2}
    return timm.models.VisionTransformer(num_classes=10, **shape | options)


def block(model, index):
    return model.encoder.layers[index]


def forward_of(module, forward):
    """Patch it as notebooks do, with a closure."""
    module.forward = lambda *args, **kwargs: forward(module, *args, **kwargs)


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class ByHeads(nn.Module):
    """A module for each head, with the key declared first."""

    def __init__(self):
        super().__init__()
        layers = ({name: nn.Linear(32, 8) for name in ("key", "query", "value")} for _ in range(4))
        self.heads, self.proj = nn.ModuleList(map(nn.ModuleDict, layers)), nn.Linear(32, 32)

    def forward(self, x, *_, **__):
        def attend(head):
            key, query = head.key(x), head.query(x)
            return (query @ key.mT / 8**0.5).softmax(-1) @ head.value(x)

        return self.proj(torch.cat([attend(head) for head in self.heads], -1)), None


class Unnamed(nn.Module):
    """Four layers in a list, the tokens first inside, and the softmax in float32."""

    def __init__(self):
        super().__init__()
        self.linears = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))

    def forward(self, x, *_, **__):
        q, k, v = (f(x.transpose(0, 1)).unflatten(-1, (4, 8)).permute(1, 2, 0, 3) for f in self.linears[:3])
        weights = F.softmax(q @ k.mT / torch.tensor(8.0).sqrt(), -1, dtype=torch.float32).to(v.dtype)
        return self.linears[3]((weights @ v).transpose(1, 2).flatten(2)), weights


class Matrices(nn.Module):
    """Bare parameters that are stored as (in, out), and declared in no useful order."""

    def __init__(self):
        super().__init__()
        for name in "ovkq":
            setattr(self, f"W_{name}", nn.Parameter(torch.randn(32, 32)))
            setattr(self, f"b_{name}", nn.Parameter(torch.zeros(32)))

    def forward(self, x, *_, **__):
        projections = x @ self.W_q + self.b_q, x @ self.W_k + self.b_k, x @ self.W_v + self.b_v
        heads = F.scaled_dot_product_attention(
            *(p.unflatten(-1, (4, 8)).transpose(1, 2) for p in projections)
        )
        return heads.transpose(1, 2).flatten(2) @ self.W_o + self.b_o, None


class Flat(nn.Module):
    """No blocks: a list for each kind of layer. The head is declared first."""

    def __init__(self, scale=None):
        super().__init__()

        def two(kind, *sizes):
            return nn.ModuleList(kind(*sizes) for _ in range(2))

        self.scale, self.classifier, self.last = scale, nn.Linear(32, 10), nn.LayerNorm(32, 1e-6)
        self.up, self.down = two(nn.Linear, 32, 64), two(nn.Linear, 64, 32)
        self.second, self.first = two(nn.LayerNorm, 32, 1e-6), two(nn.LayerNorm, 32, 1e-6)
        self.fused, self.mix = two(nn.Linear, 32, 96), two(nn.Linear, 32, 32)
        self.where, self.summary = nn.Parameter(torch.randn(17, 32)), nn.Parameter(torch.zeros(32))
        self.patches = nn.Linear(48, 32)

    def forward(self, pixels):
        summary = self.summary.expand(len(pixels), 1, -1)
        x = torch.cat([summary, self.patches(F.unfold(pixels, 4, stride=4).mT)], 1) + self.where
        for i in range(2):
            q, k, v = self.fused[i](self.first[i](x)).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
            x = x + self.mix[i](
                F.scaled_dot_product_attention(q, k, v, scale=self.scale).transpose(1, 2).flatten(2)
            )
            x = x + self.down[i](F.gelu(self.up[i](self.second[i](x))))
        return self.classifier(self.last(x[:, 0]))
