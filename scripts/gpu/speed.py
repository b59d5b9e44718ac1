"""The steps of `make gpu` that time `masked_safe` against fused kernels, and Triton's tile sizes."""

from collections.abc import Iterator
from functools import partial
from unittest import mock

from benchmarks.attention import BATCH_BY_TOKENS, WIDTH, arguments, forward_and_backward, kernel_of
from benchmarks.measuring import DTYPES, ON_GPU, Timing, Work, in_turns
from torch import Tensor

from gpu.model import half_precision
from gpu.steps import Row, in_brief
from vitmask.attention import masked_safe, sdpa
from vitmask.attention.backends.masked_safe.dispatch import choose
from vitmask.attention.backends.masked_safe.kernel import KernelCall
from vitmask.attention.backends.masked_safe.triton.tiling import Tiles, overrides, tiles_for

TARGETS = {"plain": 0.9, "padded": 1.3, "bias": 1.3}  # times the fastest fused kernel
_HOST_TARGET = 1.3  # times SDPA's time
TILED_TOKENS = (197, 1024) if ON_GPU else (17,)
_BATCHES = {tokens: BATCH_BY_TOKENS[tokens] for tokens in (197, 576, 1024)} if ON_GPU else {17: 2}
_CANDIDATES = [
    *(Tiles(64, step, 4, stages) for step, stages in [(32, 3), (64, 2), (64, 3), (128, 3)]),
    *(Tiles(128, step, warps, 3) for step in (32, 64) for warps in (4, 8)),
]
_FUSED = ("flash", "efficient", "cudnn")
_ROUNDS = 5 if ON_GPU else 1
_SAME_GRADIENT = 0.02  # two tilings round differently in half precision


def against_fused(dtype: str, mask: str, timed: bool = True) -> Iterator[Row]:
    """Forward and backward at each length. Without `timed`, it only fills Triton's cache."""
    for tokens, batch in _BATCHES.items():
        call = arguments(batch, tokens, DTYPES[dtype], mask)
        works, refusals = {"masked_safe": forward_and_backward(masked_safe, call)}, {}
        works["masked_safe"]()
        if not timed:
            continue
        for name in _FUSED:
            try:
                (work := forward_and_backward(partial(sdpa, kernel=name), call))()
                works[name] = work
            except RuntimeError as error:
                refusals[name] = in_brief(error)
        times, kernel = in_turns(works, _ROUNDS), kernel_of(call)
        speed = min((times["masked_safe"].speed_over(times[n]) for n in _FUSED if n in times), default=None)
        tensors = call["query"], call["key"], call["value"], call.get("attn_mask")
        _, reason = choose(KernelCall(*tensors, None, 0.0, False, 1.0, mask == "bias"))

        ms = _milliseconds(times)
        peers = ", ".join(f"{name} {ms.get(name, '-')}" for name in _FUSED)
        detail = f"{'' if speed is None else f'{speed:.2f}x: '}{kernel} {ms['masked_safe']} ms, {peers}"
        is_slow = ON_GPU and (kernel != "triton" or (speed is not None and speed < TARGETS[mask]))
        is_broken = reason is not None and half_precision() == "bf16"  # before sm_80, Triton is not tried
        yield Row(
            "FAIL" if is_broken else "warn" if is_slow else "pass",
            f"{detail}; {reason}" if reason else detail,
            {"shape": tensors[0].shape, "kernel": kernel, "speed": speed, "ms": ms, "refusals": refusals},
            name=f"speed {dtype} {mask} {tokens}",
        )


def on_the_host(timed: bool = True) -> Iterator[Row]:
    """What a call costs the host beside SDPA's, at a length that takes the kernels of 197 tokens."""
    from benchmarks.host import times_on_the_host  # which needs Triton

    ours, theirs = times_on_the_host("plain", _ROUNDS if timed else 1, tokens=17 if ON_GPU else 1)
    ratio = 1 / ours.speed_over(theirs)
    detail = f"{ratio:.2f} times SDPA's: {ours.median * 1e6:.0f} and {theirs.median * 1e6:.0f} µs"
    yield Row("warn" if ON_GPU and ratio > _HOST_TARGET else "pass", detail, {"ratio": ratio})


def tile_sizes(kernel: str, tokens: int, timed: bool = True) -> Iterator[Row]:
    """Forward and backward together, with one Triton kernel at each candidate size."""
    dtype = DTYPES[half_precision()]
    call = arguments(4 * _BATCHES[tokens], tokens, dtype)  # or the host's time would hide the kernel's
    work, default = forward_and_backward(masked_safe, call), tiles_for(kernel, dtype, WIDTH)
    expected, in_use = work(), kernel_of(call)

    def with_tiles(tiles: Tiles) -> tuple[Tensor, ...]:
        with mock.patch.dict(overrides, {kernel: tiles}):
            return work()

    works: dict[str, Work] = {}
    too_large, faults = [], {}
    for tiles in dict.fromkeys((default, *(_CANDIDATES if in_use == "triton" else _CANDIDATES[-1:]))):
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
        yield Row("FAIL", "; ".join(f"{label}: {fault}" for label, fault in faults.items()), figures)
    elif in_use != "triton":
        yield Row("skipped", f"The {in_use} kernel runs here, and has no such tiles.", figures)
    else:
        best, usual = min(milliseconds, key=milliseconds.__getitem__), _label(default)
        detail = f"best {best} {milliseconds[best]} ms, default {usual} {milliseconds[usual]} ms"
        yield Row("pass", detail, figures)


def _milliseconds(times: dict[str, Timing]) -> dict[str, float]:
    return {name: round(1e3 * timing.median, 3) for name, timing in times.items()}


def _label(tiles: Tiles) -> str:
    return "/".join(map(str, tiles))
