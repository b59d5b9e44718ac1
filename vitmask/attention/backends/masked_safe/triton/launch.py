"""Launch the Triton kernels on 4-D inputs with no mask or a boolean one."""

import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from vitmask.attention.backends.masked_safe.layout import empty_result
from vitmask.attention.backends.masked_safe.scaling import split_scale
from vitmask.attention.backends.masked_safe.triton import kernels


class TritonKernel:
    def __init__(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> None:
        self.inputs = query, key, value
        (batch, heads, queries, width), keys = query.shape, key.shape[2]
        self.pairs = batch * heads
        if mask is None:
            kind, self.masks = kernels.NO_MASK, (query, query[..., 0])  # never read
        else:
            mask = mask.view(torch.uint8)
            kind = kernels.KEY_MASK if mask.shape[2] == 1 else kernels.FULL_MASK
            live_keys = mask[:, :, 0] if mask.shape[2] == 1 else mask.amax(dim=2)
            self.masks = mask.expand(batch, heads, queries, keys), live_keys.expand(batch, heads, keys)
        # float16 has no products that overflow, and a scaled query would lose its small values.
        scales = (1.0, scale) if query.dtype == torch.float16 else split_scale(scale)
        self.numbers = heads, queries, keys, *scales
        self.constants = {"WIDTH": width, "VALUE_WIDTH": value.shape[3], "MASK": kind.value}

    def forward(self, stats: Tensor) -> Tensor:
        """Fills `stats`, (B, H, L, 2), for the backward pass."""
        query, _, value = self.inputs
        output = empty_result(query, value.shape[3])
        self._launch(kernels.forward_kernel, query.shape[2], [output], [stats])
        return output

    def backward(self, upstream: Tensor, output: Tensor, stats: Tensor) -> list[Tensor]:
        grad_query, grad_key, grad_value = grads = list(map(empty_result, self.inputs))
        rows = [stats, stats.new_empty(stats.shape[:3])]
        self._launch(kernels.query_gradient_kernel, grad_query.shape[2], [output, upstream, grad_query], rows)
        self._launch(kernels.key_gradient_kernel, grad_key.shape[2], [upstream, grad_key, grad_value], rows)
        return grads

    def _launch(self, kernel: Any, length: int, tensors: list[Tensor], row_data: list[Tensor]) -> None:
        query, strided = self.inputs[0], [*self.inputs, *tensors, *self.masks]
        # Fixed tiles: autotuning could choose differently in two runs, and so change the bits.
        wide, bf16 = max(query.shape[3], self.inputs[2].shape[3]) > 64, query.dtype == torch.bfloat16
        own, step = (32 if wide and not bf16 else 64), (64 if bf16 and not wide else 32)
        with torch.cuda.device(query.device) if query.is_cuda else nullcontext():
            kernel[(self.pairs * math.ceil(length / own),)](
                *strided,
                *row_data,
                *(tuple(tensor.stride()) for tensor in strided),
                *self.numbers,
                **self.constants,
                OWN=own,
                STEP=step,
                num_warps=4,
                num_stages=2,
            )
