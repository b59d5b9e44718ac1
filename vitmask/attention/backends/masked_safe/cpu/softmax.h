// From a block's scores to its weights, and back from their gradient, with the mask and dropout.
#pragma once

#include "blocks.h"

// Dropout's hash, as `dropout_mask` in kernel.py defines it.
INLINE Words mix(Words x) {
  x ^= x >> 16, x *= 0x85EBCA6B, x ^= x >> 13, x *= 0xC2B2AE35;
  return x ^ x >> 16;
}

// Each column's share of the hash; NULL without dropout.
static const Words *hash_columns(Scratch *scratch, const Call *call, Positions keys) {
  if (call->seeds.dtype == ABSENT) return NULL;
  Size columns = round_up(keys.count, GRAIN);
  Words *hashes = memset(take(scratch, columns), 0, columns * 4);
  memcpy(hashes, keys.index, keys.count * 4);
  for (Size v = 0; v < columns / LANES; v++)
    hashes[v] = mix(hashes[v] + ((const uint32_t *)call->seeds.data)[1]);
  return hashes;
}

INLINE Words hash_row(const Call *call, uint32_t query) {
  return mix((Words){0} + query + ((const uint32_t *)call->seeds.data)[0]);
}

// All ones where the weight is kept.
INLINE Words kept(Words row, Words columns, int32_t threshold) {
  return (Words)((Integers)(mix(row ^ columns) >> 8) >= threshold);
}

INLINE Floats only(Words keep, Floats x) { return (Floats)(keep & (Words)x); }

static void add_bias(const Call *call, const Block *block, Size query, Size visible, Floats *scores,
                     Size vectors, Floats *bias) {
  EACH_SPAN(span, block)
    read_bias(call, query, keys_in(block, span), (float *)bias + span->column);
  for (Size j = visible; j < vectors * LANES; j++) ((float *)bias)[j] = -INFINITY;
  // Softmax ignores a shift, but a row of -1e9 would round the scores away when added to them.
  float shift = largest_of(bias, vectors);
  for (Size v = 0; v < vectors; v++)
    scores[v] = where((Words)(bias[v] == -INFINITY), bias[v], scores[v] + (bias[v] - shift));
}

// Leaves e^(score - top) in place of the scores, and gives the share of each row's top weight.
static void exponentiate(Scratch scratch, const Call *call, const Live *live, const Block *block,
                         Matrix scores, float *shares) {
  Size vectors = scores.columns / LANES;
  Floats *bias = take(&scratch, scores.columns);
  // With nothing to add to the scores, a positive scale can wait, which spares a pass over them.
  float after = live->has_bias || !(call->score_scale > 0) ? 1 : call->score_scale;
  float before = call->score_scale / after, tops[MAX_BLOCK_ROWS] = {0};
  for (Size i = 0; i < block->queries.count; i++) {
    Floats *row = (Floats *)row_of(scores, i);
    Size query = block->queries.index[i], visible = count_below(block->keys, horizon(call, query));
    if (before != 1)
      for (Size v = 0; v < vectors; v++) row[v] *= before;
    if (live->has_holes || live->has_bias)
      add_bias(call, block, query, visible, row, vectors, bias);
    else
      for (Size v = visible / LANES; v < vectors; v++)
        row[v] = where(lanes_before(v, visible), row[v], (Floats){0} - INFINITY);
    tops[i] = largest_of(row, vectors);
  }
  // The last rows may be padding, whose scores are 0.
  for (Size i = 0; i < block->queries.count; i += AT_ONCE) {
    Floats totals[AT_ONCE] = {0}, x[AT_ONCE];
    for (Size v = 0; v < vectors; v++) {
      EACH(k) x[k] = (((Floats *)row_of(scores, i + k))[v] - tops[i + k]) * after;
      exp_of_negative(x);
      EACH(k) totals[k] += ((Floats *)row_of(scores, i + k))[v] = x[k];
    }
    EACH(k) shares[i + k] = 1 / sum_of_lanes(totals[k]);
  }
  clear_from(scores, block->queries.count);
}

static void scale_rows(Matrix matrix, Size rows, const float *factors) {
  for (Size i = 0; i < rows; i++) {
    Floats *row = (Floats *)row_of(matrix, i);
    float factor = factors[i];
    for (Size v = 0; v < matrix.columns / LANES; v++) row[v] *= factor;
  }
}

// Zeroes the weights that dropout drops. The others are not rescaled.
static void drop(Scratch scratch, const Call *call, const Block *block, Matrix weights) {
  const Words *columns = hash_columns(&scratch, call, block->keys);
  int32_t threshold = call->dropout_threshold;
  for (Size i = 0; columns && i < block->queries.count; i++) {
    Floats *weight = (Floats *)row_of(weights, i);
    Words row = hash_row(call, block->queries.index[i]);
    for (Size v = 0; v < weights.columns / LANES; v++)
      weight[v] = only(kept(row, columns[v], threshold), weight[v]);
  }
}

// Turns the gradient of what `drop` leaves into that of the scores. It also finishes the weights that
// `exponentiate` left, and drops them as `drop` does.
static void softmax_backward(Scratch scratch, const Call *call, const Block *block, Matrix gradient,
                             Matrix weights, const float *shares) {
  Size vectors = weights.columns / LANES;
  const Words *columns = hash_columns(&scratch, call, block->keys);
  Words *keep = take(&scratch, weights.columns);
  int32_t threshold = call->dropout_threshold;
  float rescale = call->dropout_rescale;
  for (Size i = 0; i < block->queries.count; i++) {
    Floats *grad = (Floats *)row_of(gradient, i), *weight = (Floats *)row_of(weights, i), total = {0};
    if (columns) {
      Words row = hash_row(call, block->queries.index[i]);
      for (Size v = 0; v < vectors; v++) {
        keep[v] = kept(row, columns[v], threshold);
        grad[v] = only(keep[v], grad[v] * rescale);
      }
    }
    float share = shares[i];
    for (Size v = 0; v < vectors; v++) total += (weight[v] *= share) * grad[v];
    float mean = sum_of_lanes(total);
    for (Size v = 0; v < vectors; v++) grad[v] = weight[v] * (grad[v] - mean);
    if (columns)
      for (Size v = 0; v < vectors; v++) weight[v] = only(keep[v], weight[v]);
  }
  clear_from(gradient, block->queries.count);
}
