"""The gradient of a bias, in Triton. It has a kernel of its own, since many heads may add to one entry."""

import triton
import triton.language as tl

from vitmask.attention.backends.masked_safe.triton.backward import grad_scores_of, softmax_of, weights_of
from vitmask.attention.backends.masked_safe.triton.memory import flat_index, load_numbers, load_rows
from vitmask.attention.backends.masked_safe.triton.scores import dot, mask_of, scaled
from vitmask.attention.backends.masked_safe.triton.sides import KEYS, QUERIES
from vitmask.attention.backends.masked_safe.triton.survey import is_live


@triton.jit
def bias_gradient_kernel(
    call: tl.tuple, upstream: tl.tuple, stats: tl.tensor, deltas: tl.tensor, sums: tl.tensor, owned: tl.tuple,
    shared: tl.tuple, OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns a tile of the bias, and sums over the tiles of scores to which that is broadcast.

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
    if not call.mask.HAS_COLUMNS:
        total, columns, width = tl.sum(total, 1, keep_dims=True), tl.zeros((1, 1), tl.int32), 1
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
    """In slices of the width: whole float32 rows on both sides would not fit the registers."""
    live_rows = is_live(call, head, rows, QUERIES, True)
    live_columns = is_live(call, head, columns, KEYS, True)
    total = tl.zeros([rows.shape[0], columns.shape[0]], tl.float32)
    for FROM in tl.static_range(0, WIDTH, 64):
        of_rows = load_rows(left, head, rows, live_rows, WIDTH, FROM, FROM + 64)
        of_columns = load_rows(right, head, columns, live_columns, WIDTH, FROM, FROM + 64)
        total = dot(scaled(call, of_rows) if IS_SCALED else of_rows, tl.trans(of_columns), total)
    return total
