// torch's tensors and the arguments of a pass, and copies of one head's live rows to and from matrices.
#pragma once

#include <stdbool.h>

#include "matrices.h"

typedef enum { ABSENT, BOOLEAN, BF16, FLOAT32, INT32 } Dtype;

// (B, H, rows, columns). Strides are in bytes, and 0 along an axis of size 1. Only a mask's columns may be
// apart. launch.py mirrors this.
typedef struct {
  char *data;
  Size dtype, sizes[4], strides[4];
} Tensor;

// Rows, in rising order.
typedef struct {
  int32_t *index;
  Size count;
} Positions;

INLINE Positions some_of(Positions all, Size first, Size at_most) {
  return (Positions){all.index + first, smaller(at_most, all.count - first)};
}

INLINE bool is_unbroken(Positions rows) {
  return rows.index[rows.count - 1] - rows.index[0] == rows.count - 1;
}

static Size count_below(Positions rows, Size end) {
  if (rows.index[rows.count - 1] < end) return rows.count;
  Size low = 0, high = rows.count;
  while (low < high) {
    Size middle = (low + high) / 2;
    if (rows.index[middle] < end) low = middle + 1;
    else high = middle;
  }
  return low;
}

INLINE Size rows_in(Tensor tensor) { return tensor.sizes[2]; }
INLINE Size columns_in(Tensor tensor) { return tensor.sizes[3]; }
INLINE void *tensor_row(Tensor tensor, Size row) { return tensor.data + row * tensor.strides[2]; }

// The other functions read the first head of a tensor. This makes another one the first.
static Tensor at_head(Tensor tensor, Size batch, Size head) {
  tensor.data += batch * tensor.strides[0] + head * tensor.strides[1];
  return tensor;
}

static Size bytes_in_row(Tensor tensor) { return columns_in(tensor) * (tensor.dtype == FLOAT32 ? 4 : 2); }

// The other heads lie between one head's rows, so the CPU's own prefetcher does not follow them.
#define ROWS_AHEAD 8
#define SHORT_HEAD 128  // up to this many rows, a head is fetched whole: see Upcoming
INLINE void prefetch_after(Tensor tensor, Positions rows, Size i) {
  if (rows_in(tensor) <= SHORT_HEAD || i + ROWS_AHEAD >= rows.count) return;
  const char *row = tensor_row(tensor, rows.index[i + ROWS_AHEAD]);
  for (Size byte = 0; byte < bytes_in_row(tensor); byte += 64) __builtin_prefetch(row + byte, 0, 2);
}

// Whether its rows can be copied as they are, a register at a time.
INLINE bool is_in_vectors(Tensor tensor) {
  return tensor.dtype == FLOAT32 && columns_in(tensor) % LANES == 0;
}

static Matrix gather(Scratch *scratch, Tensor tensor, Positions rows, float factor) {
  Size width = columns_in(tensor);
  Matrix matrix = empty(scratch, rows.count, width);
  clear_from(matrix, width == matrix.columns ? rows.count : 0);
  bool is_plain = is_in_vectors(tensor);
  for (Size i = 0; i < rows.count; i++) {
    prefetch_after(tensor, rows, i);
    const void *from = tensor_row(tensor, rows.index[i]);
    float *restrict to = row_of(matrix, i);
    if (is_plain)
      for (Size v = 0; v < width / LANES; v++) ((Floats *)to)[v] = ((const Floats *)from)[v] * factor;
    else if (tensor.dtype == FLOAT32)
      for (Size j = 0; j < width; j++) to[j] = ((const float *)from)[j] * factor;
    else
      for (Size j = 0; j < width; j++) to[j] = from_bf16(((const uint16_t *)from)[j]) * factor;
  }
  return matrix;
}

// It may overwrite the matrix.
static void scatter(Tensor tensor, Positions rows, Matrix matrix, float factor) {
  for (Size i = 0; i < rows.count; i++) {
    prefetch_after(tensor, rows, i);
    Floats *row = (Floats *)row_of(matrix, i), *to = tensor_row(tensor, rows.index[i]);
    if (is_in_vectors(tensor)) {
      for (Size v = 0; v < columns_in(tensor) / LANES; v++) to[v] = row[v] * factor;
      continue;
    }
    for (Size v = 0; v < matrix.columns / LANES; v++)
      if (tensor.dtype == FLOAT32)
        row[v] *= factor;
      else
        ((Halves *)row)[v] = narrowed(row[v] * factor);
    memcpy(to, row, bytes_in_row(tensor));
  }
}

static void zero_other_rows(Tensor tensor, Positions rows) {
  if (rows.count == rows_in(tensor)) return;
  for (Size row = 0, next = 0; row < rows_in(tensor); row++)
    if (next < rows.count && rows.index[next] == row)
      next++;
    else
      memset(tensor_row(tensor, row), 0, bytes_in_row(tensor));
}

// The arguments of one pass. launch.py mirrors this.
typedef struct {
  Tensor query, key, value, mask;
  Tensor seeds;   // (B, H, 1, 2); absent without dropout
  Tensor output;  // in the backward pass, its gradient
  Tensor grad_query, grad_key, grad_value;
  Tensor grad_mask;                // float32, and zero at first; absent if it is not needed
  float query_scale, score_scale;  // their product is the softmax scale
  float lowest;                    // a float mask blocks at this value and below
  float dropout_rescale;
  uint32_t dropout_threshold, is_causal;
} Call;

// The call with another head as the first of each tensor.
static Call for_head(Call call, Size batch, Size head) {
  Tensor *tensors[] = {&call.query,  &call.key,        &call.value,    &call.mask,       &call.seeds,
                       &call.output, &call.grad_query, &call.grad_key, &call.grad_value, &call.grad_mask};
  for (size_t i = 0; i < sizeof tensors / sizeof *tensors; i++)
    *tensors[i] = at_head(*tensors[i], batch, head);
  return call;
}

// A short head is over before the CPU has learnt what it reads. So the products of the one before it fetch
// its tensors, a few rows at a time: all at once would stall on the memory.
typedef struct {
  Tensor tensors[7];
  Size left, row;  // tensors, and the next row of the last of them
} Upcoming;

static void expect_head(Upcoming *next, const Call *call, bool backward, Size batch, Size head) {
  const Tensor *tensors[] = {&call->query,      &call->key,      &call->value,     &call->output,
                             &call->grad_query, &call->grad_key, &call->grad_value};
  next->left = backward ? 7 : 4, next->row = 0;
  for (Size i = 0; i < next->left; i++) next->tensors[next->left - 1 - i] = at_head(*tensors[i], batch, head);
}

INLINE void prefetch_some(Upcoming *next) {
  if (!next->left) return;
  const Tensor *tensor = next->tensors + next->left - 1;
  for (Size byte = 0; byte < bytes_in_row(*tensor); byte += 64)
    for (int i = 0; i < 4; i++) __builtin_prefetch((char *)tensor_row(*tensor, next->row + i) + byte, 0, 2);
  if ((next->row += 4) >= rows_in(*tensor)) next->left--, next->row = 0;
}

// How many keys, from the first on, a query could see if there were no mask.
INLINE Size horizon(const Call *call, Size query) {
  return call->is_causal ? smaller(query + 1, rows_in(call->key)) : rows_in(call->key);
}
