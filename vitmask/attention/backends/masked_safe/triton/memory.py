"""Loads and stores of the Triton kernels. A `head` is a pair: the batch's index and the head's."""

import math

import triton
import triton.language as tl


@triton.constexpr_function
def padded(width: int) -> int:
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
    """One number for each position. Only at an edge can a position lie past the end."""
    return tl.load(vector + positions, positions < length, other=0) if EDGE else tl.load(vector + positions)
