"""torchvision's ViT with its nn.MultiheadAttention written out by hand, and the slips that this invites.

python examples/copied_attention.py                       # ViT-B/16 with three faults
python examples/copied_attention.py no_scale late_dropout  # with these faults
python examples/copied_attention.py none                  # a right copy
"""

import sys
from collections.abc import Collection

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models import VisionTransformer, vit_b_16

from vitmask import diff_models

FAULTS = {
    "default_init": "the projections keep nn.Linear's initialisation",
    "dropout_in_eval": "F.dropout is not told the mode",
    "batch_first": "the input is read as (tokens, batch, width)",
    "xavier_apart": "q, k and v each get the Xavier bound of a square matrix",
    "no_scale": "the scores are not scaled",
    "softmax_axis": "the softmax runs over the queries",
    "split_heads": "the heads are split by a reshape alone",
    "swapped_qk": "query and key change places",
    "detached_key": "no gradient reaches the keys",
    "no_bias": "the output projection has no bias",
    "late_dropout": "dropout hits the heads' output, not the weights",
}


class CopiedAttention(nn.Module):
    """Self-attention with q, k and v apart, and no call of SDPA. With no faults, it is a right copy."""

    def __init__(self, width: int, heads: int, dropout: float, faults: Collection[str] = ()) -> None:
        super().__init__()
        self.heads, self.dropout, self.faults = heads, dropout, faults
        self.q, self.k, self.v = (nn.Linear(width, width) for _ in range(3))
        self.out = nn.Linear(width, width, bias="no_bias" not in faults)
        if "default_init" not in faults:
            for layer in (self.q, self.k, self.v):
                # torch draws one (3 width, width) matrix, whose bound is smaller by sqrt(2).
                nn.init.xavier_uniform_(layer.weight, gain=1.0 if "xavier_apart" in faults else 0.5**0.5)
            for layer in (self.q, self.k, self.v, self.out):
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, need_weights: bool = False
    ) -> tuple[Tensor, None]:
        faults = self.faults
        if "batch_first" in faults:
            query, key, value = (tokens.transpose(0, 1) for tokens in (query, key, value))
        q, k, v = self.split(self.q(query)), self.split(self.k(key)), self.split(self.v(value))
        if "swapped_qk" in faults:
            q, k = k, q
        if "detached_key" in faults:
            k = k.detach()
        scores = q @ k.mT * (1 if "no_scale" in faults else q.shape[-1] ** -0.5)
        weights = scores.softmax(-2 if "softmax_axis" in faults else -1)
        heads = self.drop(weights @ v) if "late_dropout" in faults else self.drop(weights) @ v
        output = self.out(heads.transpose(1, 2).flatten(2))
        return output.transpose(0, 1) if "batch_first" in faults else output, None

    def split(self, tokens: Tensor) -> Tensor:
        batch, length, _ = tokens.shape
        if "split_heads" in self.faults:
            return tokens.reshape(batch, self.heads, length, -1)
        return tokens.reshape(batch, length, self.heads, -1).transpose(1, 2)

    def drop(self, tensor: Tensor) -> Tensor:
        return F.dropout(tensor, self.dropout, training=self.training or "dropout_in_eval" in self.faults)


def with_copied_attention(model: VisionTransformer, *faults: str) -> VisionTransformer:
    """Put the copy into every block of the model."""
    if unknown := set(faults) - FAULTS.keys():
        raise ValueError(f"Unknown faults {sorted(unknown)}. Choose from {', '.join(FAULTS)}.")
    for block in model.encoder.layers:
        old = block.self_attention
        block.self_attention = CopiedAttention(old.embed_dim, old.num_heads, old.dropout, faults)
    return model


if __name__ == "__main__":
    chosen = [fault for fault in sys.argv[1:] or list(FAULTS)[:3] if fault != "none"]
    torch.manual_seed(0)
    mine = with_copied_attention(vit_b_16(attention_dropout=0.1), *chosen)
    print(diff_models(vit_b_16(attention_dropout=0.1), mine, torch.randn(2, 3, 224, 224)))
