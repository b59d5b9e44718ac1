"""`masked_safe` forward and backward, against torch's SDPA on the same call."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.measuring import DEVICE, Work, describe_machine, in_turns, peak_bytes, product_rate
from vitmask.attention import Backend, masked_safe, reference
from vitmask.attention.call import Call
from vitmask.attention.inspection import kernel_behind

HEADS, WIDTH = 6, 64
_DTYPES = {"bf16": torch.bfloat16, "float32": torch.float32}
_BATCH_BY_TOKENS = {
    "cpu": {197: 16, 576: 4, 1024: 2, 4096: 1},
    "cuda": {197: 256, 576: 64, 1024: 32, 4096: 4},
}[DEVICE.type]


def inputs(batch: int, tokens: int, dtype: torch.dtype, padded: bool = False) -> Call:
    """With `padded`, the images keep from all of their tokens down to half."""
    torch.manual_seed(0)
    query, key, value = (
        torch.randn(batch, HEADS, tokens, WIDTH).to(DEVICE, dtype).requires_grad_() for _ in range(3)
    )
    mask = torch.arange(tokens) < torch.linspace(tokens, tokens // 2, batch + 1)[1:, None]
    return Call(query, key, value, mask[:, None, None].to(DEVICE) if padded else None)


def window_mask(side: int, size: int) -> Tensor:
    """Each patch of a square grid sees the `size` x `size` patches around it."""
    patches = torch.cartesian_prod(torch.arange(side), torch.arange(side))
    return ((patches[:, None] - patches).abs() <= size // 2).all(-1).to(DEVICE)


def forward_and_backward(backend: Backend, call: Call) -> Work:
    upstream = torch.randn_like(call.query)
    leaves = [tensor for tensor in call[:4] if tensor is not None and tensor.requires_grad]
    return lambda: torch.autograd.grad(backend(*call[:6]), leaves, upstream)


def cases(dtype: torch.dtype) -> Iterator[tuple[str, Call]]:
    """Each call, with the name of its option."""
    for tokens, batch in _BATCH_BY_TOKENS.items():
        yield "", (call := inputs(batch, tokens, dtype))
        yield "padded", inputs(batch, tokens, dtype, padded=True)
        if tokens in (197, 576):
            bias = torch.randn(1, HEADS, tokens, tokens).to(DEVICE, dtype).requires_grad_()
            yield "bias", call._replace(attn_mask=bias)
            yield "causal", call._replace(is_causal=True)
            yield "dropout", call._replace(dropout_p=0.1)
        if tokens == 1024:
            yield "window", call._replace(attn_mask=window_mask(32, 7))


def run(rounds: int = 11) -> dict[str, float]:
    print(
        f"{describe_machine()}\nForward and backward, {HEADS} heads of {WIDTH}; medians of {rounds} rounds\n"
        f"\n{'':26}{'masked_safe':>17}{'SDPA':>17}{'textbook':>17}{'speed':>8}{'memory':>8}"
        "  kernel, share of product rate"
    )
    ratios: dict[str, float] = {}
    for dtype_name, dtype in _DTYPES.items():
        rate = product_rate(dtype)
        for option, call in cases(dtype):
            batch, _, tokens, _ = call.query.shape
            backends: dict[str, Backend] = {"ours": masked_safe, "sdpa": F.scaled_dot_product_attention}
            backends |= {"textbook": reference} if tokens == 197 and not option else {}
            works = {name: forward_and_backward(backend, call) for name, backend in backends.items()}
            times = in_turns(works, rounds if tokens < 4096 else max(1, rounds // 3))
            speed = times["ours"].speed_over(times["sdpa"])
            memory = peak_bytes(works["ours"]) / peak_bytes(works["sdpa"])
            name = "_".join(filter(None, [dtype_name, "" if tokens == 197 else str(tokens), option]))
            ratios |= {name: speed, f"{name}_memory": memory}
            # Seven products: two forward, and five backward with the scores computed again.
            share = 7 * 2 * batch * HEADS * tokens**2 * WIDTH / times["ours"].median / rate
            print(
                f"{f'{batch}x{tokens} {dtype_name} {option}':26}"
                f"{times['ours']!s:>17}{times['sdpa']!s:>17}{times.get('textbook', '')!s:>17}"
                f"{speed:7.2f}x{memory:7.2f}x  {kernel_behind(masked_safe(*call[:6]), call)}"
                f"{'' if option else f', {share:.0%}'}"
            )
    return ratios | {"host": _host_time(rounds)}


def _host_time(rounds: int) -> float:
    """One token, so that nearly all of the time is spent around the kernel."""
    call = inputs(1, 1, torch.float32)
    backends: dict[str, Backend] = {"ours": masked_safe, "sdpa": F.scaled_dot_product_attention}
    times = in_turns(
        {name: forward_and_backward(backend, call) for name, backend in backends.items()}, rounds
    )
    ours, sdpa = (timing.median * 1e6 for timing in times.values())
    print(f"\nThe host's time for one token: {ours:.0f} µs, against {sdpa:.0f} µs for SDPA")
    return times["ours"].speed_over(times["sdpa"])
