"""The inputs that `check_attention` tries."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vitmask.attention.call import Call
from vitmask.numerics.precision import seeded


class Case(NamedTuple):
    """One call, and the words for it in a finding."""

    label: str
    call: Call
    strided: bool = False


@dataclass
class Cases:
    """Seeded inputs on one device, in one dtype.

    Attributes:
        heads, width, tokens: If set, they hold for every case.
        brief: Leave out the long sequences, which another dtype has covered.
    """

    device: torch.device
    dtype: torch.dtype
    heads: int | None = None
    width: int | None = None
    tokens: int | None = None
    brief: bool = False
    generator: torch.Generator = field(default_factory=seeded)

    @property
    def length(self) -> int:
        """The tokens of a call that asks for no other number."""
        return self.tokens or 24

    def in_dtype(self, dtype: torch.dtype) -> "Cases":
        """The same cases from their first random number on, in another dtype."""
        return replace(self, dtype=dtype, generator=seeded())

    def noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device="cpu").to(self.device, self.dtype)

    def call(
        self,
        batch: int = 2,
        heads: int = 3,
        tokens: int = 24,
        width: int = 32,
        spread: float = 1,
        **rest: Any,
    ) -> Call:
        """A call on random inputs. `spread` is the standard deviation of the scores."""
        shape = batch, self.heads or heads, self.tokens or tokens, self.width or width
        query, key, value = (self.noise(*shape) for _ in range(3))
        return Call(query * spread**0.5, key * spread**0.5, value, **rest)

    def padding(self, tokens: int = 24) -> Tensor:
        """A mask of shape (2, 1, 1, tokens) that pads both images, by different amounts."""
        tokens = self.tokens or tokens
        lengths = torch.tensor([tokens - 1 - tokens // 8, tokens // 3 + 1])
        return (torch.arange(tokens) < lengths[:, None])[:, None, None].to(self.device)

    def scattered(self, *shape: int) -> Tensor:
        """A random square mask in which every query sees at least itself."""
        return (self.noise(*shape) > 0) | torch.eye(shape[-1], dtype=torch.bool, device=self.device)

    def as_bias(self, allowed: Tensor) -> Tensor:
        return self.noise(*allowed.shape).masked_fill(~allowed, -torch.inf)

    def ordinary(self) -> list[Case]:
        shapes = [(2, 3, 17, 32), (2, 8, 8, 16), (3, 2, 64, 64), (2, 6, 197, 64), (1, 2, 576, 64)]
        shapes += [(2, 2, 1, 16), (9, 12, 2, 128), (1, 1, 65, 72), (2, 16, 32, 32), (1, 1, 1025, 16)]
        calls = [self.call(*shape) for shape in (shapes[:1] if self.tokens else shapes)]
        cases = [Case(f"shape {tuple(call.query.shape)}", call) for call in calls]
        return [
            *cases,
            Case("a second call of one shape", self.call(*shapes[0])),
            Case("small scores", self.call(spread=0.02)),
            Case("scores of spread 4", self.call(tokens=197, spread=4)),
            Case("strided views, as timm passes", self.call(), strided=True),
        ]

    def other_shapes(self) -> list[Case]:
        call = self.call()
        query, key, value = call[:3]
        return [
            Case("one query, as in attention pooling", call._replace(query=query[:, :, :1])),
            Case("fewer queries than keys", call._replace(query=query[:, :, :7])),
            Case("more queries than keys", Call(query, key[:, :, :7], value[:, :, :7])),
            Case("another value width", call._replace(value=value[..., :16])),
            Case("3-D inputs", Call(query[0], key[0], value[0])),
        ]

    def extreme_scores(self) -> list[Case]:
        call, long = self.call(8 if self.brief else 2), 70 if self.brief else 197
        offset = torch.zeros_like(call.query)
        offset[..., 0] = 42  # 42 * 42 / sqrt(32) moves every score by 312
        tied = call.key[:, :, torch.arange(self.length) % -(-self.length // 2)]
        return [
            Case("scores of spread 16", self.call(tokens=long, spread=16)),
            Case("scores of spread 64", self.call(tokens=64, spread=64)),
            Case("scores near +300", Call(call.query + offset, call.key + offset, call.value)),
            Case("scores near -300", Call(call.query - offset, call.key + offset, call.value)),
            Case("tied maxima", Call(call.query * 4, tied, call.value)),
            Case("all scores tied", Call(call.query * 0, call.key, call.value)),
        ]

    def scales(self) -> list[Case]:
        return [Case(f"scale={scale}", self.call(scale=scale)) for scale in (0.05, 1.0)]

    def boolean_masks(self) -> list[Case]:
        cases = [
            Case(f"padding at {tokens} tokens", self.call(2, 2, tokens, 64, attn_mask=self.padding(tokens)))
            for tokens in ([self.tokens] if self.tokens else (24, 64) if self.brief else (24, 64, 197, 576))
        ]
        heads, n = self.heads or 3, self.length
        for shape in [(n, n), (2, 1, n, n), (2, 1, n, n), (2, heads, n, n), (1, heads, n, n)]:
            cases.append(Case(f"a mask of shape {shape}", self.call(attn_mask=self.scattered(*shape))))
        low = self.call(attn_mask=self.padding())
        low.query[..., 0], low.key[..., 0] = -42, 42  # a weak fill value would now outscore every real key
        left = 70 if self.brief else 300
        return [
            *cases,
            Case("padding and scores near -300", low),
            Case("padding on the left", self.call(tokens=left, attn_mask=self.padding(left).flip(-1))),
            Case("padding and scores of spread 16", self.call(spread=16, attn_mask=self.padding())),
            Case("padding and a scale", self.call(scale=0.3, attn_mask=self.padding())),
        ]

    def float_masks(self) -> list[Case]:
        heads, n = self.heads or 3, self.length
        lowest = self.as_bias(self.padding()).clamp(min=torch.finfo(self.dtype).min)
        return [
            Case("a bias", self.call(attn_mask=self.noise(2, heads, n, n))),
            Case("a large bias", self.call(attn_mask=self.noise(n, n) * 4 - 150)),
            Case("a bias with -inf", self.call(attn_mask=self.as_bias(self.scattered(2, 1, n, n)))),
            Case("the lowest finite value", self.call(attn_mask=lowest)),
            Case("a learned bias", self.call(attn_mask=self.noise(1, heads, n, n).requires_grad_())),
        ]

    def causal(self) -> list[Case]:
        call, long = self.call(is_causal=True), self.tokens or (70 if self.brief else 197)
        return [
            Case(f"{self.length} tokens", call),
            Case(f"{long} tokens", self.call(tokens=long, is_causal=True)),
            Case("fewer queries than keys", call._replace(query=call.query[:, :, :7])),
        ]

    def grouped_heads(self) -> list[Case]:
        call = self.call(heads=6, enable_gqa=True)
        total = call.query.shape[1]
        return [
            Case(f"{total} query heads on {n}", call._replace(key=call.key[:, :n], value=call.value[:, :n]))
            for n in (2, 3, 1)
            if total % n == 0
        ]

    def half_precision(self) -> list[Case]:
        return [
            Case("ordinary scores", self.call(1, 2, 197, 64)),
            Case("strided views, as timm passes", self.call(), strided=True),
        ]

    def half_precision_stress(self) -> list[Case]:
        call = self.call(2, 2, 64, 64)
        forty = torch.full_like(call.query, 40)
        return [
            *(Case(f"scores of spread {spread}", self.call(2, 2, 64, 64, spread)) for spread in (16, 4)),
            Case("q = k = 40", Call(forty, forty, call.value)),
        ]

    def mixed_dtypes(self) -> list[Case]:
        call = self.call()
        mixed = call._replace(query=call.query.float(), key=call.key.float())
        return [Case("float32 queries and keys, as a norm layer gives under autocast", mixed)]

    def with_offsets(self, size: float = 4) -> Call:
        """A call in which all keys of a head share one random offset, and all its values another."""
        call = self.call(1, 2, 197, 64)
        key, value = (tensor + size * self.noise(*tensor[:, :, :1].shape) for tensor in call[1:3])
        return Call(call.query, key, value)
