"""The loop that the Triton kernels share: a block of one side visits the tiles of the other that it sees."""

import triton
import triton.language as tl

from vitmask.attention.backends.masked_safe.triton.sides import QUERIES, length_of
from vitmask.attention.backends.masked_safe.triton.survey import reach_of, segment_of

EDGE_STEP = tl.constexpr(16)  # the narrowest matrix product


@triton.jit
def walk(
    visit: tl.constexpr, state: tl.tuple, block: tl.tuple, call: tl.tuple, head: tl.tuple, first: tl.tensor,
    SIDE: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """`state = visit(state, block, call, head, positions, EDGE)` for each tile that the block needs.

    Whole tiles come first, and need no bounds checks. What is left is the edge, which takes narrow tiles: at
    197 tokens, they end at 208 and not at 256. Empty tiles are never counted in, because a branch in the
    loop would keep Triton from loading the next tile during this one.
    """
    start, end = tl.zeros((), tl.int32), tl.zeros((), tl.int32) + length_of(call, 1 - SIDE)
    if call.IS_CAUSAL:
        if SIDE == QUERIES:
            end = tl.minimum(tl.minimum(end, first + OWN), call.queries)
        else:
            start = first // STEP * STEP
    edge = tl.maximum(start, end // STEP * STEP)
    tiles = (edge - start) // STEP
    if call.mask is not None:
        segment, segments = segment_of(call, 1 - SIDE), tl.arange(0, 32)
        reaches = reach_of(call, head, first + tl.arange(0, OWN), SIDE, True)
        is_reached = tl.max((reaches[:, None] >> segments[None, :]) & 1, 0)
        reach = tl.sum(is_reached.to(tl.int64) << segments)
        spans = tl.minimum((segments + 1) << segment, edge) - tl.maximum(segments << segment, start)
        tiles = tl.sum(is_reached * tl.maximum(spans, 0)) // STEP
        end = tl.where(_next_reached(edge, reach, segment) == edge, end, edge)

    if tiles > 0:  # on sm_90, a loop that might not run makes ptxas serialise the matrix products
        for _ in range(tiles):
            if call.mask is not None:
                start = _next_reached(start, reach, segment)
            state = visit(state, block, call, head, start // STEP * STEP + tl.arange(0, STEP), False)
            start += STEP
    # The edge is short, so loading ahead or hoisting would only cost registers.
    for narrow in tl.range(edge, end, EDGE_STEP, num_stages=1, disable_licm=True):
        state = visit(state, block, call, head, narrow + tl.arange(0, EDGE_STEP), True)
    return state


@triton.jit
def _next_reached(position: tl.tensor, reach: tl.tensor, segment: tl.tensor) -> tl.tensor:
    """The first position from this one on that lies in a segment of the reach, if there is one."""
    index = tl.minimum(position >> segment, 32)
    ahead = (reach >> index) | (1 << 32)
    lowest_bit = ((ahead & -ahead).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127  # its exponent
    return tl.maximum(position, (index + lowest_bit) << segment)
