"""`masked_safe` forward and backward, against torch's SDPA on the same call."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.measuring import DEVICE, DTYPES, ON_GPU, describe_machine, in_turns, peak_bytes, product_rate
from vitmask.attention import Backend, masked_safe, reference

HEADS, WIDTH = 6, 64
BATCH_BY_TOKENS = {197: 256, 576: 64, 1024: 32, 4096: 4} if ON_GPU else {197: 16, 576: 4, 1024: 2, 4096: 1}
_OPTIONS_BY_TOKENS = {
    197: ["bias", "causal", "dropout"],
    576: ["bias", "causal", "dropout"],
    1024: ["window"],
    4096: [],
}
_CONTESTANTS: dict[str, Backend] = {"ours": masked_safe, "sdpa": F.scaled_dot_product_attention}
Arguments = dict[str, Any]


def arguments(batch: int, tokens: int, dtype: torch.dtype, option: str = "") -> Arguments:
    """A call's arguments. `option` may be `padded`, `bias`, `window`, `causal` or `dropout`."""

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape).to(DEVICE, dtype).requires_grad_()

    torch.manual_seed(0)
    call: Arguments = {name: normal(batch, HEADS, tokens, WIDTH) for name in ("query", "key", "value")}
    if option == "padded":  # the images keep from all of their tokens down to half
        lengths = torch.linspace(tokens, tokens // 2, batch + 1)[1:]
        call["attn_mask"] = (torch.arange(tokens) < lengths[:, None, None, None]).to(DEVICE)
    elif option == "bias":
        call["attn_mask"] = normal(1, HEADS, tokens, tokens)
    elif option == "window":  # each patch of a square grid sees the 7 x 7 around it
        patches = torch.cartesian_prod(*[torch.arange(round(tokens**0.5))] * 2)
        call["attn_mask"] = ((patches[:, None] - patches).abs() <= 3).all(-1).to(DEVICE)
    return call | {"is_causal": option == "causal", "dropout_p": 0.1 if option == "dropout" else 0.0}


def forward_and_backward(backend: Backend, call: Arguments) -> Callable[[], tuple[Tensor, ...]]:
    upstream = torch.randn_like(call["query"])
    leaves = [item for item in call.values() if isinstance(item, Tensor) and item.requires_grad]
    return lambda: torch.autograd.grad(backend(**call), leaves, upstream)


def kernel_of(call: Arguments) -> str:
    """The name of the kernel that `masked_safe` runs."""
    node: Any = masked_safe(**call).grad_fn
    return node.kernel


def attention(rounds: int = 11, small: bool = False) -> dict[str, float]:
    print(describe_machine())
    ratios = _small_vit(3 * rounds)
    if small:
        return ratios
    print(
        f"\nForward and backward, {HEADS} heads of {WIDTH}; medians of {rounds} rounds\n"
        f"\n{'':26}{'masked_safe':>17}{'SDPA':>17}{'textbook':>17}{'speed':>8}{'memory':>8}"
        "  kernel, share of product rate"
    )
    for dtype in ("bf16", "float32"):
        rate = product_rate(DTYPES[dtype])
        for tokens, options in _OPTIONS_BY_TOKENS.items():
            for option in ("", "padded", *options):
                ratios |= _one_row(tokens, dtype, option, rate, rounds)
    call = arguments(1, 1, torch.float32)  # so that nearly all of the time is spent around the kernel
    works = {name: forward_and_backward(backend, call) for name, backend in _CONTESTANTS.items()}
    ours, sdpa = in_turns(works, rounds).values()
    print(f"\nOne token takes the host {ours.median * 1e6:.0f} µs, and in SDPA {sdpa.median * 1e6:.0f} µs")
    return ratios | {"host": ours.speed_over(sdpa)}


def _small_vit(rounds: int) -> dict[str, float]:
    """125 images of 65 tokens, with 4 heads of 32: as timm's projection lays them out, and apart."""
    fused = torch.randn(125, 65, 3, 4, 32, device=DEVICE).permute(2, 0, 3, 1, 4)
    ratios = {}
    for layout, tensors in {"fused": fused, "apart": fused.contiguous()}.items():
        call = {name: tensors[i].requires_grad_() for i, name in enumerate(("query", "key", "value"))}
        works = {name: forward_and_backward(backend, call) for name, backend in _CONTESTANTS.items()}
        ours, sdpa = in_turns(works, rounds).values()
        speed = ratios[f"float32_65_{layout}"] = ours.speed_over(sdpa)
        print(f"125x65 float32, heads of 32, {layout}: {ours}, SDPA {sdpa} {speed:7.2f}x")
    return ratios


def _one_row(tokens: int, dtype: str, option: str, rate: float, rounds: int) -> dict[str, float]:
    call = arguments(batch := BATCH_BY_TOKENS[tokens], tokens, DTYPES[dtype], option)
    backends = _CONTESTANTS | ({"textbook": reference} if tokens == 197 and not option else {})
    works = {name: forward_and_backward(backend, call) for name, backend in backends.items()}
    times = in_turns(works, rounds if tokens < 4096 else max(1, rounds // 3))
    speed = times["ours"].speed_over(times["sdpa"])
    memory = peak_bytes(works["ours"]) / peak_bytes(works["sdpa"])
    # Seven products: two forward, and five backward with the scores computed again.
    share = 7 * 2 * batch * HEADS * tokens**2 * WIDTH / times["ours"].median / rate
    print(
        f"{f'{batch}x{tokens} {dtype} {option}':26}"
        f"{times['ours']!s:>17}{times['sdpa']!s:>17}{times.get('textbook', '')!s:>17}"
        f"{speed:7.2f}x{memory:7.2f}x  {kernel_of(call)}{'' if option else f', {share:.0%}'}"
    )
    name = "_".join(filter(None, [dtype, "" if tokens == 197 else str(tokens), option]))
    return {name: speed, f"{name}_memory": memory}
