// Which queries and keys of one head are live, and what the mask adds to the scores between them.
#pragma once

#include <stdbool.h>

#include "tensors.h"

typedef struct {
  Positions queries, keys;
  bool has_bias;  // false for padding: once dead rows are left out, such a mask has nothing more to say
  Tensor mask;    // boolean, or float32 with -inf where it blocks
  float *bias;    // room for one row
} Live;

static Size floats_for_live(Size queries, Size keys) {
  return round_up(queries, 16) + 2 * round_up(keys, 32);
}

static void read_mask_row(Tensor mask, Size row, float *restrict bias) {
  const char *from = tensor_row(mask, row);
  Size keys = columns_in(mask), step = mask.strides[3];
  if (mask.dtype == FLOAT32)
    for (Size j = 0; j < keys; j++) bias[j] = *(const float *)(from + j * step);
  else
    for (Size j = 0; j < keys; j++) bias[j] = from[j * step] ? 0 : -INFINITY;
}

static Live find_live(Scratch *scratch, Tensor mask, Size queries, Size keys) {
  Live live = {.mask = mask};
  live.queries.index = take(scratch, queries);
  live.bias = take(scratch, round_up(keys, 32));
  int32_t *seen = live.keys.index = take(scratch, keys);  // flags first, then their positions
  for (Size j = 0; j < keys; j++) seen[j] = mask.dtype == ABSENT;

  Size unbiased = 0;
  int32_t allowed = keys, zeros = keys;  // in the current row
  for (Size i = 0; i < queries; i++) {
    if (mask.dtype != ABSENT && (i == 0 || mask.strides[2])) {
      read_mask_row(mask, i, live.bias);
      allowed = zeros = 0;
      for (Size j = 0; j < keys; j++) {
        int32_t is_allowed = live.bias[j] != -INFINITY;
        seen[j] |= is_allowed, allowed += is_allowed, zeros += live.bias[j] == 0;
      }
    }
    if (allowed) live.queries.index[live.queries.count++] = i;
    unbiased += zeros;
  }
  for (Size j = 0; j < keys; j++)
    if (seen[j]) live.keys.index[live.keys.count++] = j;
  live.has_bias = unbiased != live.queries.count * live.keys.count;
  return live;
}

static void add_bias(const Live *live, Size query, Floats *scores, Size vectors) {
  read_mask_row(live->mask, query, live->bias);
  Positions keys = live->keys;
  if (keys.index[keys.count - 1] != keys.count - 1)
    for (Size j = 0; j < keys.count; j++) live->bias[j] = live->bias[keys.index[j]];
  for (Size j = keys.count; j < vectors * LANES; j++) live->bias[j] = -INFINITY;
  Floats *bias = (Floats *)live->bias;
  // Softmax ignores a shift, but a row of -1e9 would round the scores away when added to them.
  float shift = largest_of(bias, vectors);
  for (Size v = 0; v < vectors; v++)
    scores[v] = where((Words)(bias[v] == -INFINITY), bias[v], scores[v] + (bias[v] - shift));
}
