"""Every built-in backend and variant, and a ViT to put them in that needs only torch."""

from functools import partial

import torch
import torch.nn.functional as F
from benchmarks.measuring import ON_GPU
from torch import Tensor, nn

from vitmask.attention import Backend, flex, reference, swap_attention
from vitmask.attention.registry import BUILT_IN

IMAGE, PATCH, HEADS, HEAD_WIDTH, BATCH = (224, 16, 6, 64, 32) if ON_GPU else (16, 4, 2, 16, 4)
WIDTH, CLASSES = HEADS * HEAD_WIDTH, 10


def _by_distance(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return score - (query - key).abs() / 16


def _nearby(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return ((query - key).abs() <= 64) | (key == 0)


BACKENDS: dict[str, Backend] = {name: backend for name, backend in BUILT_IN.items() if name != "control"} | {
    "reference_upcast": partial(reference, upcast=True),
    "flex": partial(flex, score_mod=_by_distance, mask_mod=_nearby),
}


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.num_heads, self.head_dim = HEADS, HEAD_WIDTH
        self.qkv, self.proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.qkv(tokens).unflatten(-1, (3, HEADS, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        return self.proj(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention = nn.Sequential(nn.LayerNorm(WIDTH), Attention())
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.attention(tokens)
        return tokens + self.mlp(tokens)


class ViT(nn.Module):
    """A ViT that is shallow, to compile quickly. On a GPU, it has the attention of ViT-S/16."""

    def __init__(self) -> None:
        super().__init__()
        self.image_size, self.patch_size = IMAGE, PATCH
        self.patches = nn.Conv2d(3, WIDTH, PATCH, PATCH)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, WIDTH))
        self.positions = nn.Parameter(0.02 * torch.randn(1 + (IMAGE // PATCH) ** 2, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(2 if ON_GPU else 1)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES))

    def forward(self, images: Tensor) -> Tensor:
        tokens = torch.cat(
            [self.cls_token.expand(len(images), -1, -1), self.patches(images).flatten(2).mT], 1
        )
        return self.head(self.blocks(tokens + self.positions).mean(1))


def half_precision() -> str:
    """The half precision that a run would train in here."""
    return "fp16" if ON_GPU and torch.cuda.get_device_capability()[0] < 8 else "bf16"


def model_and_batch(backend: str, device: torch.device) -> tuple[nn.Module, Tensor, Tensor]:
    """The same weights, images and labels in every process."""
    torch.manual_seed(0)
    images, labels = torch.randn(BATCH, 3, IMAGE, IMAGE), torch.randint(CLASSES, (BATCH,))
    return swap_attention(ViT().to(device), BACKENDS[backend]), images.to(device), labels.to(device)
