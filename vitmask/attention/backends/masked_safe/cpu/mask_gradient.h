// Add the scores' gradient to the mask's. Heads that share a mask add to each row in their own order, one
// close behind the other. So the bits do not depend on the threads, and no thread needs a copy to sum into.
#pragma once

#include <sched.h>
#include <stdatomic.h>

#include "blocks.h"

// How many rows this head is done with, and the one before it that shares its mask, if there is one.
typedef struct {
  atomic_int *own, *before;
} Turn;

static Turn turn_of(const Call *call, atomic_int *rows_done, Size batch, Size head) {
  Tensor grad = call->grad_mask;
  Size heads = call->query.sizes[1];
  atomic_int *own = rows_done + batch * heads + head;
  if (grad.sizes[1] == 1 && head) return (Turn){own, own - 1};
  if (grad.sizes[0] == 1 && batch) return (Turn){own, own - grad.sizes[1]};
  return (Turn){own, NULL};
}

static void wait_for_rows(Turn turn, Size rows) {
  while (turn.before && atomic_load_explicit(turn.before, memory_order_acquire) < rows) sched_yield();
}

static void pass_on_rows(Turn turn, Size rows) {
  // Whoever follows must follow all earlier heads, even where this one adds nothing.
  wait_for_rows(turn, rows);
  atomic_store_explicit(turn.own, rows, memory_order_release);
}

static void add_row(const Block *block, float *restrict to, const float *restrict columns) {
  EACH_SPAN(span, block) {
    Positions keys = keys_in(block, span);
    const float *from = columns + span->column;
    Size first = keys.index[0];
    if (is_unbroken(keys))
      for (Size j = 0; j < keys.count; j++) to[first + j] += from[j];
    else
      for (Size j = 0; j < keys.count; j++) to[keys.index[j]] += from[j];
  }
}

static void add_mask_gradient(Scratch scratch, Tensor grad_mask, Turn turn, const Block *block,
                              Matrix grad_scores) {
  Positions queries = block->queries;
  Size end = queries.index[queries.count - 1] + 1;
  wait_for_rows(turn, end);
  if (rows_in(grad_mask) == 1) {  // a block's own sum first, which keeps the rounding small
    Floats *total = memset(take(&scratch, grad_scores.columns), 0, grad_scores.columns * sizeof(float));
    for (Size i = 0; i < queries.count; i++)
      for (Size v = 0; v < grad_scores.columns / LANES; v++)
        total[v] += ((Floats *)row_of(grad_scores, i))[v];
    add_row(block, tensor_row(grad_mask, 0), (float *)total);
  } else {
    for (Size i = 0; i < queries.count; i++)
      add_row(block, tensor_row(grad_mask, queries.index[i]), row_of(grad_scores, i));
  }
  pass_on_rows(turn, end);
}
