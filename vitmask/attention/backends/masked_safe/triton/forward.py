"""The forward pass in Triton: a block of queries walks over the keys."""

import triton
import triton.language as tl

from vitmask.attention.backends.masked_safe.triton.masks import is_live, largest_bias, logits_of, walk
from vitmask.attention.backends.masked_safe.triton.primitives import (
    KEYS,
    QUERIES,
    dot,
    flat_index,
    in_base_two,
    is_kept,
    load_rows,
    own_block,
    padded,
    scaled,
    store_rows,
)


@triton.jit
def forward_kernel(
    call: tl.tuple, output: tl.tuple, stats: tl.tensor, OWN: tl.constexpr, STEP: tl.constexpr
) -> None:
    """Writes a block of the output, and its rows' statistics.

    For each head, `stats` holds every query's largest logit, and then log2 of every query's sum of weights.
    As one number, a large peak would round the logarithm away.
    """
    head, first = own_block(call, call.queries, OWN)
    rows = first + tl.arange(0, OWN)
    live = is_live(call, head, rows, QUERIES, True)
    query = scaled(call, load_rows(call.query, head, rows, live, call.WIDTH))
    block = rows, query, largest_bias(call, head, rows, QUERIES, True)

    peak, total = tl.full([OWN], float("-inf"), tl.float32), tl.zeros([OWN], tl.float32)
    state = peak, total, tl.zeros([OWN, padded(call.VALUE_WIDTH)], tl.float32)
    peak, total, weighted = walk(_attend, state, block, call, head, first, QUERIES, OWN, STEP)

    total = tl.where(live, total, 1.0)
    factor = (1.0 if call.dropout is None else call.dropout.rescale) / total
    store_rows(output, head, rows, call.queries, weighted * factor[:, None], live, call.VALUE_WIDTH)
    stats += 2 * flat_index(call, head) * call.queries
    tl.store(stats + rows, tl.where(live, peak, 0.0), rows < call.queries)
    tl.store(stats + call.queries + rows, tl.log2(total), rows < call.queries)


@triton.jit
def _attend(
    state: tl.tuple, block: tl.tuple, call: tl.tuple, head: tl.tuple, columns: tl.tensor, EDGE: tl.constexpr
) -> tl.tuple:
    peak, total, weighted = state
    rows, query, bias_peak = block
    live = is_live(call, head, columns, KEYS, EDGE)
    key = load_rows(call.key, head, columns, live, call.WIDTH)
    value = load_rows(call.value, head, columns, live, call.VALUE_WIDTH)
    logits = logits_of(dot(query, tl.trans(key)), bias_peak, call, head, rows, columns, QUERIES, EDGE)

    new_peak = tl.maximum(peak, tl.max(logits, 1))
    shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
    weights = tl.exp2(in_base_two(call, logits - shift[:, None]))
    decay = tl.exp2(in_base_two(call, peak - shift))
    total = total * decay + tl.sum(weights, 1)
    if call.dropout is not None:
        weights = tl.where(is_kept(call, head, rows, columns, QUERIES), weights, 0.0)
    return new_peak, total, dot(weights, value, weighted * decay[:, None])
