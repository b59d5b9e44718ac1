"""Masks in the Triton kernels: the survey of a mask, a tile's masked logits, and the loop over tiles.

The survey is a pass over the mask before the other kernels, once for all the heads that share it. It cuts the
keys into at most 32 segments, and gives each query its *reach*: a bit for each segment in which it sees a
key. Each key gets its reach over the queries. A position with no reach is dead, and a block visits only the
segments that it reaches. The survey also finds each position's largest bias.
"""

import triton
import triton.language as tl

from vitmask.attention.backends.masked_safe.triton.primitives import (
    KEYS,
    QUERIES,
    along,
    in_view,
    length_of,
    load_numbers,
    own_block,
    start_of,
)

EDGE_STEP = tl.constexpr(16)  # the narrowest matrix product


@triton.jit
def survey_kernel(call: tl.tuple, OWN: tl.constexpr, STEP: tl.constexpr) -> None:
    """Fills the survey, for the side that the grid's second axis names. `call.heads` are the mask's."""
    head, first = own_block(call, tl.maximum(call.queries, call.keys), OWN)
    if (tl.program_id(1) == QUERIES) & (first < call.queries):
        _survey(call, head, first + tl.arange(0, OWN), QUERIES, STEP)
    if (tl.program_id(1) == KEYS) & (first < call.keys):
        _survey(call, head, first + tl.arange(0, OWN), KEYS, STEP)


@triton.jit
def _survey(call: tl.tuple, head: tl.tuple, own: tl.tensor, SIDE: tl.constexpr, STEP: tl.constexpr) -> None:
    reach, peak = tl.zeros(own.shape, tl.int32), tl.full(own.shape, float("-inf"), tl.float32)
    for start in range(0, length_of(call, 1 - SIDE), STEP):
        others = start + tl.arange(0, STEP)
        rows = along(own if SIDE == QUERIES else others, QUERIES, SIDE)
        columns = along(own if SIDE == KEYS else others, KEYS, SIDE)
        allowed, bias = _read_mask(call, head, rows, columns)
        allowed &= in_view(call, rows, columns, True)
        reach |= tl.max(allowed.to(tl.int32), 1) << (start >> _segment_of(call, 1 - SIDE))
        if call.mask.IS_BIAS:
            bias = tl.where(bias == bias, bias, float("inf"))  # the maximum would hide a NaN
            peak = tl.maximum(peak, tl.max(tl.where(allowed, bias, float("-inf")), 1))
    inside = own < length_of(call, SIDE)
    tl.store(_surveyed(call, head, SIDE) + own, reach, inside)
    if call.mask.IS_BIAS:
        tl.store(_surveyed(call, head, 2 + SIDE) + own, peak.to(tl.int32, bitcast=True), inside)


@triton.jit
def _read_mask(call: tl.tuple, head: tl.tuple, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """What the mask allows in a tile, and its entries. `rows` and `columns` broadcast to the tile."""
    rows = rows if call.mask.HAS_ROWS else tl.zeros((1, 1), tl.int32)
    columns = columns if call.mask.HAS_COLUMNS else tl.zeros((1, 1), tl.int32)
    addresses = start_of(call.mask.entries, head) + (rows * call.mask.entries.row_stride + columns)
    entries = tl.load(addresses, (rows < call.queries) & (columns < call.mask.columns), other=0)
    if call.mask.IS_BIAS:
        entries = entries.to(tl.float32)
    return ~(entries <= call.mask.LOWEST), entries  # NaN is allowed, so that it shows


@triton.jit
def _segment_of(call: tl.tuple, SIDE: tl.constexpr) -> tl.tensor:
    return call.mask.query_segment if SIDE == QUERIES else call.mask.key_segment


@triton.jit
def _surveyed(call: tl.tuple, head: tl.tuple, ROW: tl.constexpr) -> tl.tensor:
    """A row of the survey: 0 and 1 hold each side's reach, and 2 and 3 the bits of its largest bias."""
    return start_of(call.mask.survey, head) + ROW * call.mask.survey.row_stride


@triton.jit
def _reach_of(
    call: tl.tuple, head: tl.tuple, positions: tl.tensor, SIDE: tl.constexpr, EDGE: tl.constexpr
) -> tl.tensor:
    return load_numbers(_surveyed(call, head, SIDE), positions, length_of(call, SIDE), EDGE)


@triton.jit
def is_live(
    call: tl.tuple, head: tl.tuple, positions: tl.tensor, SIDE: tl.constexpr, EDGE: tl.constexpr
) -> tl.tensor:
    """Whether a query sees some key, or a key is seen by some query."""
    if call.mask is not None:
        live = _reach_of(call, head, positions, SIDE, EDGE) != 0
    elif EDGE:
        live = positions < length_of(call, SIDE)
        if call.IS_CAUSAL:
            live &= positions < call.queries
    else:
        live = tl.full(positions.shape, True, tl.int1)
    return live


@triton.jit
def largest_bias(
    call: tl.tuple, head: tl.tuple, positions: tl.tensor, SIDE: tl.constexpr, EDGE: tl.constexpr
) -> tl.tensor:
    peak = tl.zeros(positions.shape, tl.float32)
    if call.mask is not None and call.mask.IS_BIAS:
        bits = load_numbers(_surveyed(call, head, 2 + SIDE), positions, length_of(call, SIDE), EDGE)
        peak = bits.to(tl.float32, bitcast=True)
    return peak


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
            unmasked, bias = _read_mask(call, head, queries, keys)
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
    """A tile's logits: its products plus the bias, and -inf where blocked."""
    allowed, bias = mask_of(call, head, rows, columns, DOWN, EDGE)
    if call.mask is not None and call.mask.IS_BIAS:
        # Softmax ignores a shift, but a row of -1e9 would round the products away.
        products += (bias - along(bias_peak, QUERIES, DOWN)) * (1 / call.logit_scale)
    return tl.where(allowed, products, float("-inf"))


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
        segment, segments = _segment_of(call, 1 - SIDE), tl.arange(0, 32)
        reaches = _reach_of(call, head, first + tl.arange(0, OWN), SIDE, True)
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
