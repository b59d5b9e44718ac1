// `masked_safe` on a CPU. One thread computes a whole head, so the bits do not depend on the thread count.
// Dead queries and keys are never read. A block holds whole rows of scores, less the keys that none of its
// queries sees, so its softmax is the ordinary one, and the backward pass just repeats it.
// R is the rows of a block and C its columns, S the live keys and E the width.
#include <omp.h>

#include "mask_gradient.h"
#include "softmax.h"

static Matrix gather_transposed(Scratch *scratch, Tensor tensor, Positions rows) {
  Matrix matrix = empty(scratch, columns_in(tensor), rows.count);
  Scratch rest = *scratch;
  transpose_into(matrix, gather(&rest, tensor, rows, 1));
  return matrix;
}

static void scatter_transposed(Scratch scratch, Tensor tensor, Positions rows, Matrix matrix, float factor) {
  scatter(tensor, rows, transposed(&scratch, matrix), factor);
}

static void forward_head(const Call *call, const Live *live, Upcoming *next, Scratch head) {
  zero_other_rows(call->output, live->queries);
  Matrix key_t = as_right(gather_transposed(&head, call->key, live->keys));  // (E, S)
  Matrix value = as_right(gather(&head, call->value, live->keys, 1));        // (S, E)

  for (Size first = 0, rows; first < live->queries.count; first += rows) {
    Scratch scratch = head;
    Block block = find_block(&scratch, call, live, first, next);
    rows = block.queries.count;
    Matrix query = gather(&scratch, call->query, block.queries, call->query_scale);  // (R, E)
    Matrix weights = product_by_key(&scratch, &block, as_left(query), key_t);        // (R, C)
    float shares[MAX_BLOCK_ROWS], powers[MAX_BLOCK_ROWS];
    exponentiate(scratch, call, live, &block, weights, shares);
    // Tied weights of 1/n would all round to bf16 the same way. So only a power of two is applied before the
    // product, which is exact and keeps the sums from overflowing, and the rest after it.
    for (Size i = 0; i < rows; i++) shares[i] /= powers[i] = power_of_two_below(shares[i]);
    scale_rows(weights, rows, powers);
    drop(scratch, call, &block, weights);
    Matrix output = product_over_keys(&scratch, &block, as_left(weights), value);
    scale_rows(output, rows, shares);
    scatter(call->output, block.queries, output, call->dropout_rescale);
  }
}

static void backward_head(const Call *call, const Live *live, Turn turn, Upcoming *next, Scratch head) {
  zero_other_rows(call->grad_query, live->queries);
  zero_other_rows(call->grad_key, live->keys);
  zero_other_rows(call->grad_value, live->keys);
  Matrix key = gather(&head, call->key, live->keys, 1);  // (S, E)
  Matrix key_t = as_right(transposed(&head, key));       // (E, S), as are the next three
  Matrix value_t = as_right(gather_transposed(&head, call->value, live->keys));
  Matrix grad_key_t = zeros(&head, columns_in(call->key), live->keys.count);
  Matrix grad_value_t = zeros(&head, columns_in(call->value), live->keys.count);
  key = as_right(key);

  for (Size first = 0, rows; first < live->queries.count; first += rows) {
    Scratch scratch = head;
    Block block = find_block(&scratch, call, live, first, next);
    rows = block.queries.count;
    Matrix query = gather(&scratch, call->query, block.queries, call->query_scale);  // (R, E)
    Matrix upstream = gather(&scratch, call->output, block.queries, 1);
    Matrix query_t = as_left(transposed(&scratch, query));  // (E, R)
    Matrix upstream_t = as_left(transposed(&scratch, upstream));

    Matrix weights = product_by_key(&scratch, &block, as_left(query), key_t);  // (R, C)
    float shares[MAX_BLOCK_ROWS];
    exponentiate(scratch, call, live, &block, weights, shares);
    Matrix grad_scores = product_by_key(&scratch, &block, as_left(upstream), value_t);
    softmax_backward(scratch, call, &block, grad_scores, weights, shares);
    if (call->grad_mask.dtype != ABSENT)
      add_mask_gradient(scratch, call->grad_mask, turn, &block, grad_scores);

    add_product_by_key(grad_value_t, &block, upstream_t, as_right(weights));
    Matrix grad_query = product_over_keys(&scratch, &block, as_left_in(weights, grad_scores), key);
    scatter(call->grad_query, block.queries, grad_query, call->query_scale * call->score_scale);
    add_product_by_key(grad_key_t, &block, query_t, as_right(grad_scores));
  }
  pass_on_rows(turn, rows_in(call->query));
  scatter_transposed(head, call->grad_key, live->keys, grad_key_t, call->score_scale);
  scatter_transposed(head, call->grad_value, live->keys, grad_value_t, call->dropout_rescale);
}

// What one thread needs in the backward pass. The forward pass needs less.
static Size scratch_floats(const Call *call) {
  Size keys = rows_in(call->key), width = larger(columns_in(call->key), columns_in(call->value));
  Size lists = 3 * round_up(keys, 32) + floats_for_spans(keys);
  Size head = floats_in(keys, width) + 4 * floats_in(width, keys);
  Size rows = smaller(rows_in(call->query), MAX_BLOCK_ROWS);
  Size block = 3 * floats_in(rows, width) + 2 * floats_in(width, rows) + 2 * floats_in(rows, keys);
  return lists + head + larger(block, floats_in(keys, width));
}

// The mask's own batch or heads: 1 where it is broadcast, or where there is none.
static Size mask_size(const Call *call, int axis) { return larger(1, call->mask.sizes[axis]); }

// Each thread's scratch, what is live under each head of the mask, and a counter for each head.
Size memory_floats(const Call *call, int threads) {
  Size lives = mask_size(call, 0) * mask_size(call, 1) * floats_for_live(call);
  return threads * scratch_floats(call) + lives + call->query.sizes[0] * call->query.sizes[1];
}

void run(const Call *call, bool backward, float *memory, int threads) {
  Size heads = call->query.sizes[1], pairs = call->query.sizes[0] * heads, floats = scratch_floats(call);
  Size mask_batch = mask_size(call, 0), mask_heads = mask_size(call, 1), per_live = floats_for_live(call);
  float *lives = memory + threads * floats;
  atomic_int *rows_done = memset(lives + mask_batch * mask_heads * per_live, 0, pairs * sizeof *rows_done);
  // A thread takes several short heads in a row, so as to know the next one. Heads that share a mask's
  // gradient would then wait for each other.
  bool is_short = larger(rows_in(call->query), rows_in(call->key)) <= SHORT_HEAD;
  Size chunk = is_short && call->grad_mask.dtype == ABSENT ? larger(1, pairs / (8 * threads)) : 1;
#pragma omp parallel num_threads(threads)
  {
    float *own = memory + omp_get_thread_num() * floats;
    Scratch scratch = {own, own + floats};
#pragma omp for
    for (Size pair = 0; pair < mask_batch * mask_heads; pair++) {
      Call one = for_head(*call, pair / mask_heads, pair % mask_heads);
      find_live(scratch, &one, lives + pair * per_live);
    }

    begin_products();
    Upcoming upcoming = {0}, *next = chunk > 1 ? &upcoming : NULL;
    // Heads start in rising order, so one that waits for its turn waits for one that is running.
#pragma omp for schedule(monotonic : dynamic, chunk) nowait
    for (Size pair = 0; pair < pairs; pair++) {
      Size batch = pair / heads, head = pair % heads;
      Call one = for_head(*call, batch, head);
      const Live *live = (Live *)(lives + (batch % mask_batch * mask_heads + head % mask_heads) * per_live);
      if ((pair + 1) % chunk && pair + 1 < pairs)
        expect_head(next, call, backward, (pair + 1) / heads, (pair + 1) % heads);
      if (backward) backward_head(&one, live, turn_of(call, rows_done, batch, head), next, scratch);
      else forward_head(&one, live, next, scratch);
    }
    end_products();
  }
}
