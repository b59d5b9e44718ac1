"""Models whose attention is written out by hand: a training step as they are, and swapped."""

import copy
import importlib.util
from collections.abc import Callable
from functools import partial

import torch
import torchvision
from torch import Tensor, nn

from benchmarks.measuring import DEVICE, DTYPES, ON_GPU, describe_machine, in_turns, peak_bytes
from benchmarks.training import stepper
from vitmask import swap_attention
from vitmask.attention import masked_safe, sdpa

_BATCH = 128 if ON_GPU else 2
_TOKENS = (256, 1024, 4096)
_MB = 2**20


def handwritten(
    rounds: int = 7, dtype: str = "bf16" if ON_GPU else "float32", only: str = ""
) -> dict[str, float]:
    """torchvision's Swin-T, and vit-pytorch's ViT-S/16 at two sizes; then memory against the tokens."""
    print(f"{describe_machine()}\nSteps with AdamW in {dtype}; medians of {rounds} rounds")
    cases: dict[str, tuple[Callable[[], nn.Module], int, int]] = {
        "swin_t": (torchvision.models.swin_t, 224, _BATCH)
    }
    if has_vit_pytorch := importlib.util.find_spec("vit_pytorch") is not None:
        cases["vit_224"] = partial(_vit_small, 224), 224, _BATCH
        cases["vit_448"] = partial(_vit_small, 448), 448, _BATCH // 2
    else:
        print("vit-pytorch is not installed, so its ViT is left out.")
    ratios: dict[str, float] = {}
    for name, (build, size, batch) in cases.items():
        if only in name:
            print(f"\n{f'{name}, batch {batch}':22}{'step':>17}{'speed':>8}{'peak memory':>14}")
            speeds = _steps(build(), torch.randn(batch, 3, size, size, device=DEVICE), DTYPES[dtype], rounds)
            ratios |= {f"{name}_{backend}": speed for backend, speed in speeds.items()}
    if has_vit_pytorch and only in "memory":
        _memory_by_tokens(DTYPES[dtype])
    return ratios


def _vit_small(size: int) -> nn.Module:
    from vit_pytorch import ViT

    return ViT(image_size=size, patch_size=16, num_classes=1000, dim=384, depth=12, heads=6, mlp_dim=1536)


def _contestants(stock: nn.Module, **backends: Callable[..., Tensor]) -> dict[str, nn.Module]:
    swapped = {name: swap_attention(copy.deepcopy(stock), backend) for name, backend in backends.items()}
    return {name: model.to(DEVICE) for name, model in ({"stock": stock} | swapped).items()}


def _no_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, scale: float | None = None
) -> Tensor:
    """Next to no work, with a gradient for each input. No backend could make a step faster than this."""
    return _Skip.apply(query, key, value)


class _Skip(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: object, upstream: Tensor) -> tuple[Tensor, ...]:
        return upstream, upstream, upstream


def _steps(stock: nn.Module, images: Tensor, dtype: torch.dtype, rounds: int) -> dict[str, float]:
    labels = torch.randint(1000, images.shape[:1], device=DEVICE)
    models = _contestants(stock, sdpa=sdpa, masked_safe=masked_safe, no_attention=_no_attention)
    steps = {
        name: partial(stepper(model, dtype, fused=True), images, labels) for name, model in models.items()
    }
    times = in_turns(steps, rounds)
    speeds = {name: timing.speed_over(times["stock"]) for name, timing in times.items()}
    for name, step in steps.items():
        models[name].zero_grad()
        print(f"{name:22}{times[name]}{speeds[name]:7.2f}x{peak_bytes(step) / _MB:11,.0f} MB")
    print(f"Attention is {1 - 1 / speeds['no_attention']:.0%} of the stock step.")
    return {name: speeds[name] for name in ("sdpa", "masked_safe")}


def _memory_by_tokens(dtype: torch.dtype) -> None:
    from vit_pytorch.vit import Attention

    def both_passes(module: nn.Module, tokens: Tensor) -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=dtype is torch.bfloat16):
            output = module(tokens)
        torch.autograd.grad(output.sum(), tokens)

    print(f"\nPeak MB of one attention module of that ViT, both passes\n{'tokens':22}", end="")
    print("".join(f"{count:10,}" for count in _TOKENS))
    inputs = [torch.randn(1, count, 384, device=DEVICE, requires_grad=True) for count in _TOKENS]
    for name, module in _contestants(Attention(384, heads=6), sdpa=sdpa, masked_safe=masked_safe).items():
        both_passes(module, inputs[0])  # a kernel's first call tests it
        peaks = (peak_bytes(partial(both_passes, module, tokens)) for tokens in inputs)
        print(f"{name:22}" + "".join(f"{peak / _MB:10,.1f}" for peak in peaks))
