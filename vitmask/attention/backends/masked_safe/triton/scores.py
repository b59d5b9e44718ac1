"""The arithmetic on one tile that both passes share."""

import triton
import triton.language as tl

from vitmask.attention.backends.masked_safe.triton.memory import flat_index
from vitmask.attention.backends.masked_safe.triton.sides import KEYS, QUERIES, along, in_view
from vitmask.attention.backends.masked_safe.triton.survey import is_live, largest_bias, read_mask

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """float32 takes three TF32 products, as in torch's fused kernel. Triton's default of one is coarse."""
    return tl.dot(left.to(right.dtype), right, total, input_precision="tf32x3")


@triton.jit
def scaled(call: tl.tuple, block: tl.tensor) -> tl.tensor:
    return (block * call.exact_scale).to(block.dtype)


@triton.jit
def mask_of(
    call: tl.tuple, head: tl.tuple, rows: tl.tensor, columns: tl.tensor, DOWN: tl.constexpr,
    EDGE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """What is allowed in a tile, and the bias."""
    queries, keys = along(rows, QUERIES, DOWN), along(columns, KEYS, DOWN)
    allowed, bias = in_view(call, queries, keys, EDGE), 0.0
    if call.mask is not None:
        if call.mask.HAS_ROWS and call.mask.HAS_COLUMNS:
            unmasked, bias = read_mask(call, head, queries, keys)
        else:  # its survey says it all, in words that are wide enough to be loaded ahead
            SIDE: tl.constexpr = QUERIES if call.mask.HAS_ROWS else KEYS
            positions = rows if SIDE == QUERIES else columns
            unmasked = along(is_live(call, head, positions, SIDE, EDGE or SIDE == DOWN), SIDE, DOWN)
            bias = along(largest_bias(call, head, positions, SIDE, EDGE or SIDE == DOWN), SIDE, DOWN)
        allowed &= unmasked
    return allowed, bias


@triton.jit
def logits_of(
    products: tl.tensor, bias_peak: tl.tensor, call: tl.tuple, head: tl.tuple, rows: tl.tensor,
    columns: tl.tensor, DOWN: tl.constexpr, EDGE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """-inf where blocked."""
    allowed, bias = mask_of(call, head, rows, columns, DOWN, EDGE)
    if call.mask is not None and call.mask.IS_BIAS:
        # Softmax ignores a shift, but a row of -1e9 would round the products away.
        products += (bias - along(bias_peak, QUERIES, DOWN)) * (1 / call.logit_scale)
    return tl.where(allowed, products, float("-inf"))


@triton.jit
def in_base_two(call: tl.tuple, below_peak: tl.tensor) -> tl.tensor:
    """Subtract the peak first: scaled before that, the two would round apart, and huge scores overflow."""
    return below_peak * (call.logit_scale * LOG2_E)


@triton.jit
def is_kept(
    call: tl.tuple, head: tl.tuple, rows: tl.tensor, columns: tl.tensor, DOWN: tl.constexpr
) -> tl.tensor:
    """The hash of dropout.py."""
    seeds = call.dropout.seeds + 2 * flat_index(call, head)
    of_rows = _mix(tl.load(seeds).to(tl.uint32) + rows.to(tl.uint32))
    of_columns = _mix(tl.load(seeds + 1).to(tl.uint32) + columns.to(tl.uint32))
    bits = _mix(along(of_rows, QUERIES, DOWN) ^ along(of_columns, KEYS, DOWN))
    return (bits >> 8).to(tl.int32) >= call.dropout.threshold


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)
