// `masked_safe` on a CPU. One thread computes a whole head, so the bits do not depend on the thread count.
// Dead queries and keys are never read. A block holds whole rows of scores, so its softmax is the ordinary
// one, and the backward pass just repeats it. R is the rows of a block, S the live keys and E the width.
#include <omp.h>

#include "masks.h"
#include "products.h"

#define BLOCK_ROWS 64

// launch.py mirrors this.
typedef struct {
  Tensor query, key, value, mask;
  Tensor output;  // in the backward pass, its gradient
  Tensor grad_query, grad_key, grad_value;
  float query_scale, score_scale;  // their product is the softmax scale
} Call;

static Positions block_at(Positions all, Size first) {
  return (Positions){all.index + first, smaller(BLOCK_ROWS, all.count - first)};
}

static Matrix gather_transposed(Scratch *scratch, Tensor tensor, Positions rows) {
  Matrix matrix = empty(scratch, columns_in(tensor), rows.count);
  Scratch rest = *scratch;
  transpose_into(matrix, gather(&rest, tensor, rows, 1));
  return matrix;
}

static void scatter_transposed(Scratch scratch, Tensor tensor, Positions rows, Matrix matrix, float factor) {
  scatter(tensor, rows, transposed(&scratch, matrix), factor);
}

// Leaves e^(score - top) in place of the scores, and gives the share of each row's top weight.
static void exponentiate(Matrix scores, float scale, const Live *live, Positions block, float *shares) {
  Size vectors = scores.columns / LANES;
  for (Size i = 0; i < block.count; i++) {
    Floats *row = (Floats *)row_of(scores, i);
    if (scale != 1)
      for (Size v = 0; v < vectors; v++) row[v] *= scale;
    if (live->has_bias) add_bias(live, block.index[i], row, vectors);
    for (Size j = live->keys.count; j < scores.columns; j++) ((float *)row)[j] = -INFINITY;
  }
  for (Size i = 0; i < block.count; i++) {
    Floats *row = (Floats *)row_of(scores, i), total = {0};
    float top = largest_of(row, vectors);
    for (Size v = 0; v < vectors; v++) total += row[v] = exp_of_negative(row[v] - top);
    shares[i] = 1 / sum_of_lanes(total);
  }
  clear_from(scores, block.count);
}

static void scale_rows(Matrix matrix, Size rows, const float *factors) {
  for (Size i = 0; i < rows; i++)
    for (Size v = 0; v < matrix.columns / LANES; v++) ((Floats *)row_of(matrix, i))[v] *= factors[i];
}

// Turns the gradient of the weights into that of the scores.
static void softmax_backward(Matrix gradient, Matrix weights) {
  Size vectors = weights.columns / LANES;
  for (Size i = 0; i < weights.rows; i++) {
    Floats *row = (Floats *)row_of(gradient, i), *weight = (Floats *)row_of(weights, i), total = {0};
    for (Size v = 0; v < vectors; v++) total += weight[v] * row[v];
    float mean = sum_of_lanes(total);
    for (Size v = 0; v < vectors; v++) row[v] = weight[v] * (row[v] - mean);
  }
}

static void forward_head(const Call *call, const Live *live, Scratch head) {
  zero_other_rows(call->output, live->queries);
  Matrix key_t = as_right(gather_transposed(&head, call->key, live->keys));  // (E, S)
  Matrix value = as_right(gather(&head, call->value, live->keys, 1));        // (S, E)

  for (Size first = 0; first < live->queries.count; first += BLOCK_ROWS) {
    Scratch scratch = head;
    Positions block = block_at(live->queries, first);
    Matrix query = gather(&scratch, call->query, block, call->query_scale);  // (R, E)
    Matrix weights = product(&scratch, as_left(query), key_t);               // (R, S)
    float shares[BLOCK_ROWS], powers[BLOCK_ROWS];
    exponentiate(weights, call->score_scale, live, block, shares);
    // Tied weights of 1/n would all round to bf16 the same way. So only a power of two is applied before the
    // product, which is exact and keeps the sums from overflowing, and the rest after it.
    for (Size i = 0; i < block.count; i++) shares[i] /= powers[i] = power_of_two_below(shares[i]);
    scale_rows(weights, block.count, powers);
    Matrix output = product(&scratch, as_left(weights), value);
    scale_rows(output, block.count, shares);
    scatter(call->output, block, output, 1);
  }
}

static void backward_head(const Call *call, const Live *live, Scratch head) {
  zero_other_rows(call->grad_query, live->queries);
  zero_other_rows(call->grad_key, live->keys);
  zero_other_rows(call->grad_value, live->keys);
  Matrix key = gather(&head, call->key, live->keys, 1);  // (S, E)
  Matrix key_t = as_right(transposed(&head, key));       // (E, S), as are the next three
  Matrix value_t = as_right(gather_transposed(&head, call->value, live->keys));
  Matrix grad_key_t = zeros(&head, columns_in(call->key), live->keys.count);
  Matrix grad_value_t = zeros(&head, columns_in(call->value), live->keys.count);
  key = as_right(key);

  for (Size first = 0; first < live->queries.count; first += BLOCK_ROWS) {
    Scratch scratch = head;
    Positions block = block_at(live->queries, first);
    Matrix query = gather(&scratch, call->query, block, call->query_scale);  // (R, E)
    Matrix upstream = gather(&scratch, call->output, block, 1);
    Matrix query_t = as_left(transposed(&scratch, query));  // (E, R)
    Matrix upstream_t = as_left(transposed(&scratch, upstream));

    Matrix weights = product(&scratch, as_left(query), key_t);  // (R, S)
    float shares[BLOCK_ROWS];
    exponentiate(weights, call->score_scale, live, block, shares);
    scale_rows(weights, block.count, shares);
    Matrix grad_scores = product(&scratch, as_left(upstream), value_t);
    softmax_backward(grad_scores, weights);

    add_product(grad_value_t, upstream_t, as_right(weights));
    Matrix grad_query = product(&scratch, as_left_in(weights, grad_scores), key);
    scatter(call->grad_query, block, grad_query, call->query_scale * call->score_scale);
    add_product(grad_key_t, query_t, as_right(grad_scores));
  }
  scatter_transposed(head, call->grad_key, live->keys, grad_key_t, call->score_scale);
  scatter_transposed(head, call->grad_value, live->keys, grad_value_t, 1);
}

// What one thread needs in the backward pass. The forward pass needs less.
Size scratch_floats(const Call *call) {
  Size keys = rows_in(call->key), width = larger(columns_in(call->key), columns_in(call->value));
  Size head = floats_in(keys, width) + 4 * floats_in(width, keys);
  Size block =
      3 * floats_in(BLOCK_ROWS, width) + 2 * floats_in(width, BLOCK_ROWS) + 2 * floats_in(BLOCK_ROWS, keys);
  return floats_for_live(rows_in(call->query), keys) + head + larger(block, floats_in(keys, width));
}

// `memory` holds `scratch_floats` for each thread.
void run(const Call *call, bool backward, float *memory, int threads) {
  Size heads = call->query.sizes[1], floats = scratch_floats(call);
#pragma omp parallel num_threads(threads)
  {
    float *own = memory + omp_get_thread_num() * floats;
    begin_products();
#pragma omp for schedule(dynamic) nowait
    for (Size pair = 0; pair < call->query.sizes[0] * heads; pair++) {
      Call one = *call;
      Tensor *tensors[] = {&one.query,  &one.key,        &one.value,    &one.mask,
                           &one.output, &one.grad_query, &one.grad_key, &one.grad_value};
      for (int i = 0; i < 8; i++) *tensors[i] = at_head(*tensors[i], pair / heads, pair % heads);
      Scratch scratch = {own, own + floats};
      Live live = find_live(&scratch, one.mask, rows_in(one.query), rows_in(one.key));
      (backward ? backward_head : forward_head)(&one, &live, scratch);
    }
    end_products();
  }
}
