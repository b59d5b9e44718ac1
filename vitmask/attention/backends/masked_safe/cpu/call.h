// The arguments of one pass. launch.py mirrors this.
#pragma once

#include "tensors.h"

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

// How many keys, from the first on, a query could see if there were no mask.
INLINE Size horizon(const Call *call, Size query) {
  return call->is_causal ? smaller(query + 1, rows_in(call->key)) : rows_in(call->key);
}
