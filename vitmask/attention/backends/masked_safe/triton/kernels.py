"""`masked_safe` for a GPU: online softmax over tiles, with no score matrix in memory.

Each program owns the rows that it writes, so there are no atomics and the bits repeat. A tensor arrives as
a pointer and a tuple of strides. A dead query or key is loaded as zeros, so what it holds cannot matter.
"""

import triton
import triton.language as tl

NO_MASK, KEY_MASK, FULL_MASK = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.constexpr_function
def _padded(width: int) -> int:
    return max(16, 1 << (width - 1).bit_length())


@triton.jit
def _place(length: tl.tensor, heads: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """This program's (batch, head), that pair's flat index, and its block of positions."""
    blocks = tl.cdiv(length, BLOCK)
    pair = (tl.program_id(0) // blocks).to(tl.int64)
    return (pair // heads, pair % heads), pair, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _addresses(
    pointer: tl.tensor, strides: tl.tuple, head: tl.tuple, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    start = pointer + head[0] * strides[0] + head[1] * strides[1]
    return start + rows[:, None] * strides[2] + columns[None, :] * strides[3]


@triton.jit
def _load(
    pointer: tl.tensor,
    strides: tl.tuple,
    head: tl.tuple,
    rows: tl.tensor,
    wanted: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    columns = tl.arange(0, _padded(WIDTH))
    addresses = _addresses(pointer, strides, head, rows, columns)
    return tl.load(addresses, wanted[:, None] & (columns[None, :] < WIDTH), other=0.0)


@triton.jit
def _store(
    pointer: tl.tensor,
    strides: tl.tuple,
    head: tl.tuple,
    rows: tl.tensor,
    length: tl.tensor,
    tile: tl.tensor,
    live: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    columns = tl.arange(0, tile.shape[1])
    inside = (rows[:, None] < length) & (columns[None, :] < WIDTH)
    tl.store(_addresses(pointer, strides, head, rows, columns), tl.where(live[:, None], tile, 0.0), inside)


@triton.jit
def _live_keys(
    live: tl.tensor, strides: tl.tuple, head: tl.tuple, keys: tl.tensor, length: tl.tensor, MASK: tl.constexpr
) -> tl.tensor:
    found = keys < length
    if MASK != NO_MASK:
        addresses = live + head[0] * strides[0] + head[1] * strides[1] + keys * strides[2]
        found = tl.load(addresses, found, other=0) != 0
    return found


@triton.jit
def _allowed(
    mask: tl.tensor,
    strides: tl.tuple,
    head: tl.tuple,
    queries: tl.tensor,
    keys: tl.tensor,
    query_ok: tl.tensor,
    key_ok: tl.tensor,
    MASK: tl.constexpr,
) -> tl.tensor:
    allowed = query_ok[:, None] & key_ok[None, :]
    if MASK == FULL_MASK:
        allowed = tl.load(_addresses(mask, strides, head, queries, keys), allowed, other=0) != 0
    return allowed


@triton.jit
def _any(flags: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    """Whether a tile has work in it."""
    found = True
    if MASK != NO_MASK:
        found = tl.max(flags.to(tl.int32)) > 0
    return found


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.dot(left, right, input_precision="ieee")  # for float32, the default is TF32


@triton.jit
def _gradient_dot(grad_scores: tl.tensor, right: tl.tensor) -> tl.tensor:
    if right.dtype == tl.float16:  # a score's gradient may be beyond float16 although the sum is not
        product = tl.dot(grad_scores, right.to(tl.float32), input_precision="tf32x3")
    else:
        product = _dot(grad_scores.to(right.dtype), right)
    return product


@triton.jit
def forward_kernel(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, output: tl.tensor, mask: tl.tensor, live: tl.tensor,
    stats: tl.tensor, query_strides: tl.tuple, key_strides: tl.tuple, value_strides: tl.tuple,
    output_strides: tl.tuple, mask_strides: tl.tuple, live_strides: tl.tuple, heads: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, exact_scale: tl.tensor, rest_of_scale: tl.tensor,
    WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, MASK: tl.constexpr, OWN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:  # fmt: skip
    head, pair, rows = _place(queries, heads, OWN)
    q = _load(query, query_strides, head, rows, rows < queries, WIDTH)
    q = (q * exact_scale).to(q.dtype)
    peak, total = tl.full([OWN], float("-inf"), tl.float32), tl.zeros([OWN], tl.float32)
    weighted = tl.zeros([OWN, _padded(VALUE_WIDTH)], tl.float32)
    sees_a_key = tl.full([OWN], MASK == NO_MASK, tl.int32)

    for start in range(0, keys, STEP):
        columns = start + tl.arange(0, STEP)
        key_ok = _live_keys(live, live_strides, head, columns, keys, MASK)
        allowed = _allowed(mask, mask_strides, head, rows, columns, rows < queries, key_ok, MASK)
        if _any(allowed if MASK == FULL_MASK else key_ok, MASK):
            k = _load(key, key_strides, head, columns, key_ok, WIDTH)
            v = _load(value, value_strides, head, columns, key_ok, VALUE_WIDTH)
            scores = tl.where(allowed, _dot(q, tl.trans(k)) * rest_of_scale, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
            weights, decay = tl.exp(scores - shift[:, None]), tl.exp(peak - shift)
            total = total * decay + tl.sum(weights, 1)
            weighted = weighted * decay[:, None] + _dot(weights.to(v.dtype), v)
            peak = new_peak
            sees_a_key |= tl.max(allowed.to(tl.int32), 1) if MASK == FULL_MASK else 1

    # Two statistics, since their sum would round the logarithm away when scores are large.
    query_ok = sees_a_key != 0
    inverse = tl.where(query_ok, 1 / tl.where(query_ok, total, 1.0), 0.0)
    tl.store(stats + 2 * (pair * queries + rows), tl.where(query_ok, peak, 0.0), rows < queries)
    tl.store(stats + 2 * (pair * queries + rows) + 1, inverse, rows < queries)
    _store(output, output_strides, head, rows, queries, weighted * inverse[:, None], query_ok, VALUE_WIDTH)


@triton.jit
def _row_stats(stats: tl.tensor, pair: tl.tensor, rows: tl.tensor, queries: tl.tensor) -> tl.tuple:
    peak = tl.load(stats + 2 * (pair * queries + rows), rows < queries, other=0.0)
    inverse = tl.load(stats + 2 * (pair * queries + rows) + 1, rows < queries, other=0.0)
    return peak, inverse, inverse != 0


@triton.jit
def _weights(scores: tl.tensor, allowed: tl.tensor, peak: tl.tensor, inverse: tl.tensor) -> tl.tensor:
    # A product summed in another order may pass the forward pass's peak, by a lot if the scores are huge.
    return tl.where(allowed, tl.exp(tl.minimum(tl.where(allowed, scores, 0.0) - peak, 0.0)) * inverse, 0.0)


@triton.jit
def query_gradient_kernel(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, output: tl.tensor, upstream: tl.tensor,
    grad_query: tl.tensor, mask: tl.tensor, live: tl.tensor, stats: tl.tensor, deltas: tl.tensor,
    query_strides: tl.tuple, key_strides: tl.tuple, value_strides: tl.tuple, output_strides: tl.tuple,
    upstream_strides: tl.tuple, grad_strides: tl.tuple, mask_strides: tl.tuple, live_strides: tl.tuple,
    heads: tl.tensor, queries: tl.tensor, keys: tl.tensor, exact_scale: tl.tensor, rest_of_scale: tl.tensor,
    WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, MASK: tl.constexpr, OWN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Also leaves each row's sum of upstream times output in `deltas`, for the next kernel."""
    head, pair, rows = _place(queries, heads, OWN)
    peak, inverse, query_ok = _row_stats(stats, pair, rows, queries)
    q = _load(query, query_strides, head, rows, query_ok, WIDTH)
    q = (q * exact_scale).to(q.dtype)
    up = _load(upstream, upstream_strides, head, rows, query_ok, VALUE_WIDTH)
    out = _load(output, output_strides, head, rows, query_ok, VALUE_WIDTH)
    delta = tl.sum(up.to(tl.float32) * out.to(tl.float32), 1)
    tl.store(deltas + pair * queries + rows, delta, rows < queries)
    to_query = tl.zeros(q.shape, tl.float32)

    for start in range(0, keys, STEP):
        columns = start + tl.arange(0, STEP)
        key_ok = _live_keys(live, live_strides, head, columns, keys, MASK)
        allowed = _allowed(mask, mask_strides, head, rows, columns, query_ok, key_ok, MASK)
        if _any(allowed if MASK == FULL_MASK else key_ok, MASK):
            k = _load(key, key_strides, head, columns, key_ok, WIDTH)
            v = _load(value, value_strides, head, columns, key_ok, VALUE_WIDTH)
            weights = _weights(_dot(q, tl.trans(k)) * rest_of_scale, allowed, peak[:, None], inverse[:, None])
            grad_scores = tl.where(allowed, weights * (_dot(up, tl.trans(v)) - delta[:, None]), 0.0)
            to_query += _gradient_dot(grad_scores, k)

    _store(
        grad_query,
        grad_strides,
        head,
        rows,
        queries,
        to_query * (exact_scale * rest_of_scale),
        query_ok,
        WIDTH,
    )


@triton.jit
def key_gradient_kernel(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, upstream: tl.tensor, grad_key: tl.tensor,
    grad_value: tl.tensor, mask: tl.tensor, live: tl.tensor, stats: tl.tensor, deltas: tl.tensor,
    query_strides: tl.tuple, key_strides: tl.tuple, value_strides: tl.tuple, upstream_strides: tl.tuple,
    grad_key_strides: tl.tuple, grad_value_strides: tl.tuple, mask_strides: tl.tuple,
    live_strides: tl.tuple, heads: tl.tensor, queries: tl.tensor, keys: tl.tensor, exact_scale: tl.tensor,
    rest_of_scale: tl.tensor, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, MASK: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Its tiles are (keys, queries), so that no weight needs transposing."""
    head, pair, columns = _place(keys, heads, OWN)
    key_ok = _live_keys(live, live_strides, head, columns, keys, MASK)
    k = _load(key, key_strides, head, columns, key_ok, WIDTH)
    k = (k * exact_scale).to(k.dtype)
    v = _load(value, value_strides, head, columns, key_ok, VALUE_WIDTH)
    to_key, to_value = tl.zeros(k.shape, tl.float32), tl.zeros(v.shape, tl.float32)

    for start in range(0, tl.where(_any(key_ok, MASK), queries, 0), STEP):
        rows = start + tl.arange(0, STEP)
        peak, inverse, query_ok = _row_stats(stats, pair, rows, queries)
        allowed = tl.trans(_allowed(mask, mask_strides, head, rows, columns, query_ok, key_ok, MASK))
        if _any(allowed, MASK if MASK == FULL_MASK else NO_MASK):
            q = _load(query, query_strides, head, rows, query_ok, WIDTH)
            up = _load(upstream, upstream_strides, head, rows, query_ok, VALUE_WIDTH)
            delta = tl.load(deltas + pair * queries + rows, query_ok, other=0.0)
            weights = _weights(_dot(k, tl.trans(q)) * rest_of_scale, allowed, peak[None, :], inverse[None, :])
            grad_scores = tl.where(allowed, weights * (_dot(v, tl.trans(up)) - delta[None, :]), 0.0)
            to_value += _dot(weights.to(up.dtype), up)
            to_key += _gradient_dot(grad_scores, q)

    _store(
        grad_key, grad_key_strides, head, columns, keys, to_key * (exact_scale * rest_of_scale), key_ok, WIDTH
    )
    _store(grad_value, grad_value_strides, head, columns, keys, to_value, key_ok, VALUE_WIDTH)
