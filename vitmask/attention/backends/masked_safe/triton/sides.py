"""The two sides of a tile. `rows` are queries and `columns` keys, but either may run `DOWN` the tile."""

import triton
import triton.language as tl

QUERIES, KEYS = tl.constexpr(0), tl.constexpr(1)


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
