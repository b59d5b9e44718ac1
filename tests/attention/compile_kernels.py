"""Compile what TritonKernel would launch, for a GPU that is not there. Prints each kernel's shared memory."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from vitmask.attention.backends.masked_safe.triton.launch import TritonKernel


class AbsentGpu:
    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_only(kernel, *args, grid, warmup, run=JITFunction.run, **kwargs):
    compiled = run(kernel, *args, grid=grid, warmup=True, **kwargs)
    assert compiled.asm["cubin"]
    assert "atom." not in compiled.asm["ptx"]  # atomic sums would not repeat their bits
    print(compiled.metadata.shared)


triton.runtime.driver.set_active(AbsentGpu())
JITFunction.run = compile_only
for variant in sys.argv[2:]:
    dtype, width, mask_rows = variant.split(":")
    q, k, v = torch.empty(2, 197, 3, 6, int(width), dtype=getattr(torch, dtype)).permute(2, 0, 3, 1, 4)
    mask = torch.ones(2, 1, int(mask_rows), 197, dtype=torch.bool) if int(mask_rows) else None
    kernel, stats = TritonKernel(q, k, v, mask, 0.1), torch.empty(2, 6, 197, 2)
    output = kernel.forward(stats)
    kernel.backward(output, output, stats)
