"""`masked_safe` forward and backward, against fused SDPA."""

import torch
import torch.nn.functional as F

from benchmarks.measuring import DEVICE, Work, describe_machine, in_turns, peak_bytes, product_rate
from vitmask.attention import Backend, masked_safe, reference
from vitmask.attention.call import Call
from vitmask.attention.inspection import kernel_behind

HEADS, WIDTH = 6, 64
_DTYPES = {"bf16": torch.bfloat16, "float32": torch.float32}
_BATCH_BY_TOKENS = {"cpu": {197: 16, 1024: 2, 4096: 1}, "cuda": {197: 256, 576: 64, 1024: 32, 4096: 4}}


def inputs(batch: int, tokens: int, dtype: torch.dtype, padded: bool = False) -> Call:
    """With `padded`, the images keep from all of their tokens down to half."""
    torch.manual_seed(0)
    query, key, value = (
        torch.randn(batch, HEADS, tokens, WIDTH).to(DEVICE, dtype).requires_grad_() for _ in range(3)
    )
    mask = torch.arange(tokens) < torch.linspace(tokens, tokens // 2, batch + 1)[1:, None]
    return Call(query, key, value, mask[:, None, None].to(DEVICE) if padded else None)


def forward_and_backward(backend: Backend, call: Call) -> Work:
    upstream = torch.randn_like(call.query)
    return lambda: torch.autograd.grad(backend(*call[:4]), call[:3], upstream)


def run(rounds: int = 15) -> dict[str, float]:
    print(
        f"{describe_machine()}\nForward and backward, {HEADS} heads of {WIDTH}; medians of {rounds} rounds\n"
    )
    print(
        f"{'':24}{'masked_safe':>17}{'fused SDPA':>17}{'textbook':>17}{'speed':>8}{'memory':>8}"
        "  kernel, share of product rate"
    )
    ratios: dict[str, float] = {}
    for dtype_name, dtype in _DTYPES.items():
        rate = product_rate(dtype)
        for tokens, batch in _BATCH_BY_TOKENS[DEVICE.type].items():
            for padded in (False, True):
                call = inputs(batch, tokens, dtype, padded)
                backends: dict[str, Backend] = {"ours": masked_safe, "fused": F.scaled_dot_product_attention}
                backends |= {"textbook": reference} if tokens == 197 else {}
                works = {name: forward_and_backward(backend, call) for name, backend in backends.items()}
                times = in_turns(works, rounds if tokens < 4096 else max(1, rounds // 3))
                speed, memory = (
                    times["ours"].speed_over(times["fused"]),
                    peak_bytes(works["ours"]) / peak_bytes(works["fused"]),
                )
                name = f"{dtype_name}{'' if tokens == 197 else f'_{tokens}'}{'_padded' if padded else ''}"
                ratios |= {name: speed, f"{name}_memory": memory}
                # Seven products: two forward, and five backward with the scores computed again.
                share = (
                    ""
                    if padded
                    else f", {7 * 2 * batch * HEADS * tokens**2 * WIDTH / times['ours'].median / rate:.0%}"
                )
                title = f"{batch}x{tokens} {dtype_name}{', padded' if padded else ''}"
                print(
                    f"{title:24}{times['ours']!s:>17}{times['fused']!s:>17}{times.get('textbook', '')!s:>17}"
                    f"{speed:7.2f}x{memory:7.2f}x  {kernel_behind(masked_safe(*call[:4]), call)}{share}"
                )
    return ratios
