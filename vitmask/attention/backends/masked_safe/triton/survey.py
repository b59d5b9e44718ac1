"""A pass over the mask, once for all the heads that share it, before the kernels that use it.

It cuts the keys into at most 32 segments, and gives each query its *reach*: a bit for each segment in which
it sees a key. Each key gets its reach over the queries. A position with no reach is dead, and a block visits
only the segments that it reaches. It also finds each position's largest bias.
"""

import triton
import triton.language as tl

from vitmask.attention.backends.masked_safe.triton.memory import load_numbers, own_block, start_of
from vitmask.attention.backends.masked_safe.triton.sides import KEYS, QUERIES, along, in_view, length_of


@triton.jit
def survey_kernel(call: tl.tuple, OWN: tl.constexpr, STEP: tl.constexpr) -> None:
    """`call.heads` is that of the mask. The second axis of the grid says which side is surveyed."""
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
        allowed, bias = read_mask(call, head, rows, columns)
        allowed &= in_view(call, rows, columns, True)
        reach |= tl.max(allowed.to(tl.int32), 1) << (start >> segment_of(call, 1 - SIDE))
        if call.mask.IS_BIAS:
            bias = tl.where(bias == bias, bias, float("inf"))  # the maximum would hide a NaN
            peak = tl.maximum(peak, tl.max(tl.where(allowed, bias, float("-inf")), 1))
    inside = own < length_of(call, SIDE)
    tl.store(_surveyed(call, head, SIDE) + own, reach, inside)
    if call.mask.IS_BIAS:
        tl.store(_surveyed(call, head, 2 + SIDE) + own, peak.to(tl.int32, bitcast=True), inside)


@triton.jit
def read_mask(call: tl.tuple, head: tl.tuple, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """What the mask allows in a tile, and its entries. `rows` and `columns` broadcast to the tile."""
    rows = rows if call.mask.HAS_ROWS else tl.zeros((1, 1), tl.int32)
    columns = columns if call.mask.HAS_COLUMNS else tl.zeros((1, 1), tl.int32)
    addresses = start_of(call.mask.entries, head) + (rows * call.mask.entries.row_stride + columns)
    entries = tl.load(addresses, (rows < call.queries) & (columns < call.mask.columns), other=0)
    if call.mask.IS_BIAS:
        entries = entries.to(tl.float32)
    return ~(entries <= call.mask.LOWEST), entries  # NaN is allowed, so that it shows


@triton.jit
def segment_of(call: tl.tuple, SIDE: tl.constexpr) -> tl.tensor:
    return call.mask.query_segment if SIDE == QUERIES else call.mask.key_segment


@triton.jit
def _surveyed(call: tl.tuple, head: tl.tuple, ROW: tl.constexpr) -> tl.tensor:
    """A survey's rows are the reach of each side, and then the bits of each side's largest bias."""
    return start_of(call.mask.survey, head) + ROW * call.mask.survey.row_stride


@triton.jit
def reach_of(
    call: tl.tuple, head: tl.tuple, positions: tl.tensor, SIDE: tl.constexpr, EDGE: tl.constexpr
) -> tl.tensor:
    return load_numbers(_surveyed(call, head, SIDE), positions, length_of(call, SIDE), EDGE)


@triton.jit
def is_live(
    call: tl.tuple, head: tl.tuple, positions: tl.tensor, SIDE: tl.constexpr, EDGE: tl.constexpr
) -> tl.tensor:
    """Whether a query sees some key, or a key is seen by some query."""
    if call.mask is not None:
        live = reach_of(call, head, positions, SIDE, EDGE) != 0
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
