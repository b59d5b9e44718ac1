// Read a mask, and find the queries and keys of one head that it leaves alive.
#pragma once

#include <stdbool.h>

#include "tensors.h"

typedef struct {
  Positions queries, keys;
  // Neither holds for padding: once dead rows are left out, such a mask has nothing more to say.
  bool has_holes;  // the mask blocks some live key for some live query
  bool has_bias;   // it adds something other than 0
} Live;

// What one entry adds to its score: -inf where it blocks.
INLINE float bias_at(const Dtype dtype, const char *entry, float lowest) {
  if (dtype == BOOLEAN) return *entry ? 0 : -INFINITY;
  float bias = dtype == BF16 ? from_bf16(*(const uint16_t *)entry) : *(const float *)entry;
  return bias <= lowest ? -INFINITY : bias;
}

// Runs `function(dtype, step, ...)` with constants for a mask whose columns are adjacent, so that its loops
// become vector code. `step` is the bytes between two columns.
#define FOR_LAYOUT_OF(mask, function, ...)                                               \
  ((mask).dtype == BOOLEAN && (mask).strides[3] == 1 ? function(BOOLEAN, 1, __VA_ARGS__) \
   : (mask).dtype == BF16 && (mask).strides[3] == 2  ? function(BF16, 2, __VA_ARGS__)    \
   : (mask).dtype == FLOAT32 && (mask).strides[3] == 4                                   \
       ? function(FLOAT32, 4, __VA_ARGS__)                                               \
       : function((mask).dtype, (mask).strides[3], __VA_ARGS__))

INLINE void read_bias_as(const Dtype dtype, const Size step, const char *row, float lowest, Positions keys,
                         float *restrict bias) {
  Size first = keys.index[0];
  if (is_unbroken(keys))
    for (Size j = 0; j < keys.count; j++) bias[j] = bias_at(dtype, row + (first + j) * step, lowest);
  else
    for (Size j = 0; j < keys.count; j++) bias[j] = bias_at(dtype, row + keys.index[j] * step, lowest);
}

static void read_bias(const Call *call, Size query, Positions keys, float *bias) {
  FOR_LAYOUT_OF(call->mask, read_bias_as, tensor_row(call->mask, query), call->lowest, keys, bias);
}

typedef struct {
  int32_t allowed, biased;
} Tally;

INLINE Tally mark_seen_as(const Dtype dtype, const Size step, const char *row, float lowest, Size first,
                          Size end, uint8_t *restrict seen) {
  int32_t allowed = 0, zeros = 0;
  for (Size j = first; j < end; j++)
    if (dtype == BOOLEAN) {
      uint8_t is_allowed = row[j * step] != 0;
      seen[j] |= is_allowed, allowed += is_allowed;
    } else {
      float bias = bias_at(dtype, row + j * step, lowest);
      seen[j] |= bias != -INFINITY, allowed += bias != -INFINITY, zeros += bias == 0;
    }
  return (Tally){allowed, dtype == BOOLEAN ? 0 : allowed - zeros};
}

// Flags the keys that a query sees, from `first` to its horizon.
static Tally mark_seen(const Call *call, Size query, Size first, uint8_t *seen) {
  Size end = horizon(call, query);
  if (call->mask.dtype == ABSENT) {
    memset(seen + first, 1, end - first);
    return (Tally){end - first, 0};
  }
  return FOR_LAYOUT_OF(call->mask, mark_seen_as, tensor_row(call->mask, query), call->lowest, first, end,
                       seen);
}

static uint8_t *no_key_seen(Scratch *scratch, const Call *call) {
  return memset(take(scratch, rows_in(call->key)), 0, rows_in(call->key));
}

// A `Live` and its two lists.
static Size floats_for_live(const Call *call) {
  return 16 + round_up(rows_in(call->query), 16) + round_up(rows_in(call->key), 16);
}

// Writes it at the start of `space`, which has `floats_for_live`.
static void find_live(Scratch scratch, const Call *call, float *space) {
  Live live = {0};
  live.queries.index = (int32_t *)space + 16;
  live.keys.index = live.queries.index + round_up(rows_in(call->query), 16);
  uint8_t *seen = no_key_seen(&scratch, call);

  Size pairs = 0;  // that are allowed, less those that would be without holes
  for (Size i = 0, allowed = 0; i < rows_in(call->query); i++) {
    bool repeats = i && !call->mask.strides[2];  // then only the keys past the last horizon are new
    Tally tally = mark_seen(call, i, repeats ? horizon(call, i - 1) : 0, seen);
    allowed = repeats ? allowed + tally.allowed : tally.allowed;
    if (allowed) live.queries.index[live.queries.count++] = i;
    pairs += allowed, live.has_bias |= tally.biased;
  }
  for (Size j = 0; j < rows_in(call->key); j++)
    if (seen[j]) live.keys.index[live.keys.count++] = j;

  for (Size i = 0; i < live.queries.count; i++)
    pairs -= count_below(live.keys, horizon(call, live.queries.index[i]));
  live.has_holes = pairs != 0;
  *(Live *)space = live;
}
