"""Loads, stores and arithmetic on one tile, for all the Triton kernels.

`call` is the `Attention` of launch.py, and `head` is a pair: the batch's index and the head's. A tile has two
sides. `rows` are positions of `QUERIES` and `columns` of `KEYS`, but either side may run `DOWN` the tile.
Only a tile at an `EDGE` can reach past the end of a side.
"""

import math

import triton
import triton.language as tl
from triton.language.target_info import is_hip

QUERIES, KEYS = tl.constexpr(0), tl.constexpr(1)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def length_of(call: tl.tuple, SIDE: tl.constexpr) -> tl.tensor:
    return call.queries if SIDE == QUERIES else call.keys


@triton.jit
def along(vector: tl.tensor, SIDE: tl.constexpr, DOWN: tl.constexpr) -> tl.tensor:
    """A number for each position of that side, in the shape that broadcasts to the tile."""
    return vector[:, None] if SIDE == DOWN else vector[None, :]


@triton.jit
def in_view(call: tl.tuple, rows: tl.tensor, columns: tl.tensor, EDGE: tl.constexpr) -> tl.tensor:
    """What the lengths and `is_causal` allow, for `rows` and `columns` that broadcast to the tile."""
    allowed = columns <= rows if call.IS_CAUSAL else tl.full((1, 1), True, tl.int1)
    if EDGE:
        allowed &= (rows < call.queries) & (columns < call.keys)
    return allowed


@triton.constexpr_function
def padded(width: int) -> int:
    """The width of a tile that holds such rows: a power of two, from 16 up."""
    return max(16, 1 << (width - 1).bit_length())


@triton.constexpr_function
def _alignment(width: int) -> int:
    return math.gcd(width, 8)


@triton.jit
def own_block(call: tl.tuple, length: tl.tensor, OWN: tl.constexpr) -> tl.tuple:
    """This program's head, and the first of its positions."""
    blocks = tl.cdiv(length, OWN)
    index = tl.program_id(0) // blocks
    return (index // call.heads, index % call.heads), tl.program_id(0) % blocks * OWN


@triton.jit
def flat_index(call: tl.tuple, head: tl.tuple) -> tl.tensor:
    return head[0].to(tl.int64) * call.heads + head[1]


@triton.jit
def start_of(matrices: tl.tuple, head: tl.tuple, ALIGNMENT: tl.constexpr = 1) -> tl.tensor:
    offset = head[0].to(tl.int64) * matrices.batch_stride + head[1].to(tl.int64) * matrices.head_stride
    return matrices.data + (offset if ALIGNMENT == 1 else offset // ALIGNMENT * ALIGNMENT)


@triton.jit
def _addresses(
    matrices: tl.tuple, head: tl.tuple, rows: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    # The strides are aligned already. Triton notices that only for multiples of 16, which 72 is not.
    ALIGNMENT: tl.constexpr = _alignment(WIDTH)
    row_stride = matrices.row_stride // ALIGNMENT * ALIGNMENT
    return start_of(matrices, head, ALIGNMENT) + (rows[:, None] * row_stride + columns)


@triton.jit
def load_rows(
    matrices: tl.tuple, head: tl.tuple, rows: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr,
    FROM: tl.constexpr = 0, UP_TO: tl.constexpr = 128,
) -> tl.tensor:  # fmt: skip
    columns = FROM + tl.arange(0, padded((WIDTH if WIDTH < UP_TO else UP_TO) - FROM))[None, :]
    addresses = _addresses(matrices, head, rows, columns, WIDTH)
    return tl.load(addresses, live[:, None] & (columns < WIDTH), other=0.0)


@triton.jit
def store_rows(
    matrices: tl.tuple, head: tl.tuple, rows: tl.tensor, length: tl.tensor, block: tl.tensor, live: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, block.shape[1])[None, :]
    addresses = _addresses(matrices, head, rows, columns, WIDTH)
    tl.store(addresses, tl.where(live[:, None], block, 0.0), (rows[:, None] < length) & (columns < WIDTH))


@triton.jit
def load_numbers(vector: tl.tensor, positions: tl.tensor, length: tl.tensor, EDGE: tl.constexpr) -> tl.tensor:
    """One number for each position, and 0 past the end."""
    return tl.load(vector + positions, positions < length, other=0) if EDGE else tl.load(vector + positions)


@triton.constexpr_function
def precision(on_nvidia: str) -> str:
    """How float32 is multiplied. Most of AMD's GPUs have no TF32."""
    return "ieee" if is_hip() else on_nvidia


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """total + left @ right. float32 takes three TF32 products, as in torch's fused kernel: one is coarse."""
    return tl.dot(left.to(right.dtype), right, total, input_precision=precision("tf32x3"))


@triton.jit
def scaled(call: tl.tuple, block: tl.tensor) -> tl.tensor:
    return (block * call.exact_scale).to(block.dtype)


@triton.jit
def in_base_two(call: tl.tuple, below_peak: tl.tensor) -> tl.tensor:
    """The argument of exp2. The peak goes first, or the two would round apart, and huge scores overflow."""
    return below_peak * (call.logit_scale * LOG2_E)


@triton.jit
def is_kept(
    call: tl.tuple, head: tl.tuple, rows: tl.tensor, columns: tl.tensor, DOWN: tl.constexpr
) -> tl.tensor:
    """Which weights of a tile dropout keeps, as `dropout_mask` in kernel.py defines it."""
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
