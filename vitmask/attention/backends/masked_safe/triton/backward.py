"""The backward pass in Triton: a kernel for the queries, one for the keys and values, and one for a bias.

A score's gradient is weight * (the weight's gradient - delta), where delta is the weighted mean of the
latter over the row. So a row of them sums to zero.
"""

import triton
import triton.language as tl

from vitmask.attention.backends.masked_safe.triton.masks import (
    is_live,
    largest_bias,
    logits_of,
    mask_of,
    walk,
)
from vitmask.attention.backends.masked_safe.triton.primitives import (
    KEYS,
    QUERIES,
    along,
    dot,
    flat_index,
    in_base_two,
    is_kept,
    load_numbers,
    load_rows,
    own_block,
    precision,
    scaled,
    store_rows,
)


@triton.jit
def query_gradient_kernel(
    call: tl.tuple, upstream: tl.tuple, stats: tl.tensor, deltas: tl.tensor, output: tl.tuple,
    grad_query: tl.tuple, OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Writes a block of the query's gradient, and its `deltas` for the other kernels.

    Fused kernels take delta from the rounded output. Its error is then multiplied by any offset that the
    keys share, and can swamp the gradient. Here that delta is only an estimate: what a row of gradients
    sums to in place of zero is its error, and is taken out afterwards.
    """
    head, first = own_block(call, call.queries, OWN)
    rows = first + tl.arange(0, OWN)
    live = is_live(call, head, rows, QUERIES, True)
    query = scaled(call, load_rows(call.query, head, rows, live, call.WIDTH))
    up = load_rows(upstream, head, rows, live, call.VALUE_WIDTH)
    out = load_rows(output, head, rows, live, call.VALUE_WIDTH)
    delta = tl.sum(up.to(tl.float32) * out.to(tl.float32), 1)
    block = rows, query, up, softmax_of(call, head, stats, rows, True), delta

    zeros = tl.zeros(query.shape, tl.float32)
    state = zeros, _first_gain(query), zeros, tl.zeros([OWN], tl.float32)
    total, gain, mean_key, error = walk(_add_keys, state, block, call, head, first, QUERIES, OWN, STEP)

    gradient = total * (1 / gain)[:, None] - error[:, None] * mean_key
    gradient *= call.exact_scale * call.logit_scale
    store_rows(grad_query, head, rows, call.queries, gradient, live, call.WIDTH)
    deltas += flat_index(call, head) * call.queries
    tl.store(deltas + rows, tl.where(live, delta + error, 0.0), rows < call.queries)


@triton.jit
def _add_keys(
    state: tl.tuple, block: tl.tuple, call: tl.tuple, head: tl.tuple, columns: tl.tensor, EDGE: tl.constexpr
) -> tl.tuple:
    total, gain, mean_key, error = state
    rows, query, up, softmax, delta = block
    live = is_live(call, head, columns, KEYS, EDGE)
    key = load_rows(call.key, head, columns, live, call.WIDTH)
    value = load_rows(call.value, head, columns, live, call.VALUE_WIDTH)
    weights = weights_of(dot(query, tl.trans(key)), softmax, call, head, rows, columns, QUERIES, EDGE)
    grad_weights = dot(up, tl.trans(value))
    grad_scores, _ = grad_scores_of(weights, grad_weights, delta, call, head, rows, columns, QUERIES)
    grad_scores, total, gain = _rounded(grad_scores, total, gain, key.dtype)
    error += tl.sum(grad_scores.to(tl.float32), 1) / gain
    coarse: tl.constexpr = precision("tf32")  # the mean key only scales an error
    mean_key = tl.dot(weights.to(key.dtype), key, mean_key, input_precision=coarse)
    return dot(grad_scores, key, total), gain, mean_key, error


@triton.jit
def key_gradient_kernel(
    call: tl.tuple, upstream: tl.tuple, stats: tl.tensor, deltas: tl.tensor, grad_key: tl.tuple,
    grad_value: tl.tuple, OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Writes a block of the key's and the value's gradient. Its tiles are (keys, queries)."""
    head, first = own_block(call, call.keys, OWN)
    columns = first + tl.arange(0, OWN)
    live = is_live(call, head, columns, KEYS, True)
    key = scaled(call, load_rows(call.key, head, columns, live, call.WIDTH))
    value = load_rows(call.value, head, columns, live, call.VALUE_WIDTH)
    block = columns, key, value, upstream, stats, deltas + flat_index(call, head) * call.queries

    state = tl.zeros(key.shape, tl.float32), _first_gain(key), tl.zeros(value.shape, tl.float32)
    to_key, gain, to_value = walk(_add_queries, state, block, call, head, first, KEYS, OWN, STEP)

    to_key *= (call.exact_scale * call.logit_scale / gain)[:, None]
    if call.dropout is not None:
        to_value *= call.dropout.rescale
    store_rows(grad_key, head, columns, call.keys, to_key, live, call.WIDTH)
    store_rows(grad_value, head, columns, call.keys, to_value, live, call.VALUE_WIDTH)


@triton.jit
def _add_queries(
    state: tl.tuple, block: tl.tuple, call: tl.tuple, head: tl.tuple, rows: tl.tensor, EDGE: tl.constexpr
) -> tl.tuple:
    to_key, gain, to_value = state
    columns, key, value, upstream, stats, deltas = block
    live = is_live(call, head, rows, QUERIES, EDGE)
    query = load_rows(call.query, head, rows, live, call.WIDTH)
    softmax = softmax_of(call, head, stats, rows, EDGE)
    weights = weights_of(dot(key, tl.trans(query)), softmax, call, head, rows, columns, KEYS, EDGE)
    up = load_rows(upstream, head, rows, live, call.VALUE_WIDTH)
    delta = load_numbers(deltas, rows, call.queries, EDGE)
    grad_weights = dot(value, tl.trans(up))
    grad_scores, kept = grad_scores_of(weights, grad_weights, delta, call, head, rows, columns, KEYS)
    grad_scores, to_key, gain = _rounded(grad_scores, to_key, gain, query.dtype)
    return dot(grad_scores, query, to_key), gain, dot(kept, up, to_value)


@triton.jit
def bias_gradient_kernel(
    call: tl.tuple, upstream: tl.tuple, stats: tl.tensor, deltas: tl.tensor, sums: tl.tensor, owned: tl.tuple,
    shared: tl.tuple, OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Writes a tile of the bias's gradient: the sum over the tiles of scores to which that one is broadcast.

    `owned` and `shared` count those two kinds of tile along the four axes. The second axis of the grid splits
    the sum into parts, so that a small bias keeps the GPU busy too: `sums` is (parts, *the bias's shape).
    """
    own = _unravel(tl.program_id(0), owned)
    total = tl.zeros([OWN, STEP], tl.float32)
    for index in range(tl.program_id(1), shared[0] * shared[1] * shared[2] * shared[3], tl.num_programs(1)):
        at = _unravel(index, shared)
        rows = (own[2] + at[2]) * OWN + tl.arange(0, OWN)
        columns = (own[3] + at[3]) * STEP + tl.arange(0, STEP)
        total += _bias_tile(call, (own[0] + at[0], own[1] + at[1]), upstream, stats, deltas, rows, columns)

    rows, columns = own[2] * OWN + tl.arange(0, OWN)[:, None], own[3] * STEP + tl.arange(0, STEP)[None, :]
    height, width = call.queries, call.keys
    if not call.mask.HAS_ROWS:
        total, rows, height = tl.sum(total, 0, keep_dims=True), tl.zeros((1, 1), tl.int32), 1
    sums += ((tl.program_id(1).to(tl.int64) * owned[0] + own[0]) * owned[1] + own[1]) * height * width
    tl.store(sums + (rows * width + columns), total, (rows < height) & (columns < width))


@triton.jit
def _unravel(index: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    row, head = index // sizes[3], index // sizes[3] // sizes[2]
    return head // sizes[1], head % sizes[1], row % sizes[2], index % sizes[3]


@triton.jit
def _bias_tile(
    call: tl.tuple, head: tl.tuple, upstream: tl.tuple, stats: tl.tensor, deltas: tl.tensor, rows: tl.tensor,
    columns: tl.tensor,
) -> tl.tensor:  # fmt: skip
    products = _products(call, head, call.query, call.key, rows, columns, call.WIDTH, True)
    grad_weights = _products(call, head, upstream, call.value, rows, columns, call.VALUE_WIDTH, False)
    delta = load_numbers(deltas + flat_index(call, head) * call.queries, rows, call.queries, True)
    softmax = softmax_of(call, head, stats, rows, True)
    weights = weights_of(products, softmax, call, head, rows, columns, QUERIES, True)
    grad_scores, _ = grad_scores_of(weights, grad_weights, delta, call, head, rows, columns, QUERIES)
    allowed, _ = mask_of(call, head, rows, columns, QUERIES, True)
    return tl.where(allowed, grad_scores, 0.0)  # also in a row that has met a NaN


@triton.jit
def _products(
    call: tl.tuple, head: tl.tuple, left: tl.tuple, right: tl.tuple, rows: tl.tensor, columns: tl.tensor,
    WIDTH: tl.constexpr, IS_SCALED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """left @ right.T for a tile, in slices of the width: whole float32 rows would not fit the registers."""
    live_rows = is_live(call, head, rows, QUERIES, True)
    live_columns = is_live(call, head, columns, KEYS, True)
    total = tl.zeros([rows.shape[0], columns.shape[0]], tl.float32)
    for FROM in tl.static_range(0, WIDTH, 64):
        of_rows = load_rows(left, head, rows, live_rows, WIDTH, FROM, FROM + 64)
        of_columns = load_rows(right, head, columns, live_columns, WIDTH, FROM, FROM + 64)
        total = dot(scaled(call, of_rows) if IS_SCALED else of_rows, tl.trans(of_columns), total)
    return total


@triton.jit
def softmax_of(
    call: tl.tuple, head: tl.tuple, stats: tl.tensor, rows: tl.tensor, EDGE: tl.constexpr
) -> tl.tuple:
    """What `weights_of` needs of each row: its largest bias, and the forward pass's two statistics."""
    stats += 2 * flat_index(call, head) * call.queries
    peak = load_numbers(stats, rows, call.queries, EDGE)
    log_total = load_numbers(stats + call.queries, rows, call.queries, EDGE)
    return largest_bias(call, head, rows, QUERIES, EDGE), peak, log_total


@triton.jit
def weights_of(
    products: tl.tensor, softmax: tl.tuple, call: tl.tuple, head: tl.tuple, rows: tl.tensor,
    columns: tl.tensor, DOWN: tl.constexpr, EDGE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    bias_peak, peak, log_total = softmax
    logits = logits_of(products, bias_peak, call, head, rows, columns, DOWN, EDGE)
    # A product summed in another order may pass the forward pass's peak, by a lot if the scores are huge.
    below_peak = tl.minimum(logits - along(peak, QUERIES, DOWN), 0.0)
    return tl.exp2(in_base_two(call, below_peak) - along(log_total, QUERIES, DOWN))


@triton.jit
def grad_scores_of(
    weights: tl.tensor, grad_weights: tl.tensor, delta: tl.tensor, call: tl.tuple, head: tl.tuple,
    rows: tl.tensor, columns: tl.tensor, DOWN: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The scores' gradient, and the weights that dropout has kept."""
    kept = weights
    if call.dropout is not None:
        keep = is_kept(call, head, rows, columns, DOWN)
        kept = tl.where(keep, weights, 0.0)
        grad_weights = tl.where(keep, grad_weights * call.dropout.rescale, 0.0)
    return weights * (grad_weights - along(delta, QUERIES, DOWN)), kept


@triton.jit
def _first_gain(block: tl.tensor) -> tl.tensor:
    return tl.full([block.shape[0]], 2.0**40 if block.dtype == tl.float16 else 1.0, tl.float32)


@triton.jit
def _rounded(grad_scores: tl.tensor, total: tl.tensor, gain: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """The scores' gradient in the dtype of the product that is added to `total`, both times a row's `gain`.

    It may lie outside float16's range although the sum does not. So the gain falls as larger values come.
    """
    if DTYPE.is_fp16():
        largest = tl.maximum(tl.max(tl.abs(grad_scores), 1), 2.0**-26)
        new_gain = tl.minimum(gain, 2.0**14 / largest)
        grad_scores *= new_gain[:, None]
        total *= (new_gain / gain)[:, None]
        gain = new_gain
    return grad_scores.to(DTYPE), total, gain
