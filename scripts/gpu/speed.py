"""`masked_safe` against each of torch's fused kernels, and the Triton kernels at each tile size."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from benchmarks.attention import HEADS, WIDTH, inputs
from benchmarks.measuring import DEVICE, Timing, Work, in_turns
from torch import Tensor

from gpu.machine import DTYPES, ON_GPU, half_precision
from gpu.steps import Row, in_brief
from vitmask.attention import Backend, masked_safe, sdpa
from vitmask.attention.backends.masked_safe.dispatch import choose
from vitmask.attention.backends.masked_safe.interface import KernelCall
from vitmask.attention.backends.masked_safe.triton.tiling import CANDIDATES, Tiles, tiles_for, using_tiles
from vitmask.attention.call import Call
from vitmask.attention.inspection import kernel_behind

Gradients = tuple[Tensor, ...]

BATCH_BY_TOKENS = {197: 256, 576: 64, 1024: 32} if ON_GPU else {17: 2}
TILED_TOKENS = (197, 1024) if ON_GPU else (17,)
TARGETS = {"plain": 0.9, "padded": 1.3, "bias": 1.3}  # times the fastest fused kernel
_FUSED = ("flash", "efficient", "cudnn")
_ROUNDS = 5 if ON_GPU else 1
_SAME_GRADIENT = 0.02  # two tilings round differently in half precision


def against_fused(dtype: str, mask: str, timed: bool = True) -> Iterator[Row]:
    """Without `timed`, it only fills Triton's cache."""
    for tokens in BATCH_BY_TOKENS:
        call = _call(tokens, dtype, mask)
        works = {"masked_safe": _work(masked_safe, call)}
        works["masked_safe"]()
        if not timed:
            continue
        refusals = {}
        for name in _FUSED:
            try:
                (work := _work(partial(sdpa, kernel=name), call))()
                works[name] = work
            except RuntimeError as error:
                refusals[name] = in_brief(error)
        times, kernel = in_turns(works, _ROUNDS), kernel_behind(masked_safe(*call[:4]), call)
        speed = min((times["masked_safe"].speed_over(times[n]) for n in _FUSED if n in times), default=None)
        milliseconds = _milliseconds(times)
        peers = ", ".join(f"{name} {milliseconds.get(name, '-')}" for name in _FUSED)
        detail = (
            f"{'' if speed is None else f'{speed:.2f}x: '}{kernel} {milliseconds['masked_safe']} ms, {peers}"
        )
        is_slow = ON_GPU and (kernel != "triton" or (speed is not None and speed < TARGETS[mask]))
        reason = choose(KernelCall(*call[:4], None, 0.0, False, 1.0, mask == "bias")).reason
        is_broken = reason is not None and half_precision() == "bf16"  # before sm_80, Triton is not tried
        figures = {
            "shape": call.query.shape,
            "kernel": kernel,
            "speed": speed,
            "ms": milliseconds,
            "refusals": refusals,
        }
        status = "FAIL" if is_broken else "warn" if is_slow else "pass"
        yield Row(f"speed {dtype} {mask} {tokens}", status, detail + f"; {reason}" * bool(reason), figures)


def tile_sizes(kernel: str, tokens: int, timed: bool = True) -> Iterator[Row]:
    """Forward and backward together, with this one kernel's tiles changed."""
    # A larger batch, or the host's time would hide the kernel's.
    query, key, value = (
        x.detach().repeat(4, 1, 1, 1).requires_grad_() for x in _call(tokens, half_precision(), "plain")[:3]
    )
    call, name = Call(query, key, value), f"tiles {kernel} {tokens}"
    work, default = _work(masked_safe, call), tiles_for(kernel, query.dtype, WIDTH)
    expected, in_use = work(), kernel_behind(masked_safe(query, key, value), call)

    def with_tiles(tiles: Tiles) -> Gradients:
        with using_tiles(**{kernel: tiles}):
            return work()

    works: dict[str, Work] = {}
    too_large, faults = [], {}
    for tiles in dict.fromkeys((default, *(CANDIDATES if in_use == "triton" else CANDIDATES[-1:]))):
        try:
            pairs = zip(with_tiles(tiles), expected, strict=True)
            if all((a - b).float().norm() <= _SAME_GRADIENT * b.float().norm() for a, b in pairs):
                works[_label(tiles)] = partial(with_tiles, tiles)
            else:
                faults[_label(tiles)] = "wrong gradients"
        except Exception as error:
            if type(error).__name__ == "OutOfResources":  # Triton's, for too much shared memory
                too_large.append(_label(tiles))
            else:
                faults[_label(tiles)] = in_brief(error)
    if not timed:
        return
    milliseconds = _milliseconds(in_turns(works, _ROUNDS))
    figures = {"default": _label(default), "ms": milliseconds, "too_large": too_large, "faults": faults}
    if faults:
        yield Row(name, "FAIL", "; ".join(f"{label}: {fault}" for label, fault in faults.items()), figures)
    elif in_use != "triton":
        yield Row(name, "skipped", f"The {in_use} kernel runs here, and has no such tiles.", figures)
    else:
        best, usual = min(milliseconds, key=milliseconds.__getitem__), _label(default)
        detail = f"best {best} {milliseconds[best]} ms, default {usual} {milliseconds[usual]} ms"
        yield Row(name, "pass", detail, figures)


def _milliseconds(times: dict[str, Timing]) -> dict[str, float]:
    return {name: round(1e3 * timing.median, 3) for name, timing in times.items()}


def _label(tiles: Tiles) -> str:
    return "/".join(map(str, tiles))


def _call(tokens: int, dtype: str, mask: str) -> Call:
    call = inputs(BATCH_BY_TOKENS[tokens], tokens, DTYPES[dtype], mask == "padded")
    if mask != "bias":
        return call
    bias = torch.randn(1, HEADS, tokens, tokens, device=DEVICE, dtype=DTYPES[dtype], requires_grad=True)
    return call._replace(attn_mask=bias)


def _work(backend: Backend, call: Call) -> Callable[[], Gradients]:
    leaves = [tensor for tensor in call[:4] if tensor is not None and tensor.requires_grad]
    upstream = torch.randn_like(call.query)
    return lambda: torch.autograd.grad(backend(*call[:4]), leaves, upstream)
