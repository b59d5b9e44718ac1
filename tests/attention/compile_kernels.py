"""Compile what `masked_safe` would launch, for a GPU that is not there, and print what each kernel became.

Usage: compile_kernels.py ARCHITECTURE:DTYPE:WIDTH:TOKENS[:OPTION...]...
"""

import io
import json
import os
import re
import sys
from contextlib import redirect_stdout

import torch
import triton
from benchmarks.host import AbsentGpu
from triton.runtime.jit import JITFunction

from vitmask.attention.backends.masked_safe.kernel import KernelCall
from vitmask.attention.backends.masked_safe.triton import launch


def compile_only(kernel, *arguments, warmup, run=JITFunction.run, **options):
    with redirect_stdout(io.StringIO()) as ptxas:
        compiled = run(kernel, *arguments, warmup=True, **options)
    if "amdgcn" in compiled.asm:
        print(json.dumps({"kernel": kernel.__name__, "shared_bytes": compiled.metadata.shared}))
    if not ptxas.getvalue():  # it was compiled for the forward pass
        return
    ptx = compiled.asm["ptx"]
    facts = {
        "kernel": kernel.__name__,
        "variant": variant,
        "spilled_bytes": int(re.search(r"(\d+) bytes spill stores", ptxas.getvalue())[1]),
        "ptxas_notes": re.findall(r"\(C\d+\).*", ptxas.getvalue()),
        "shared_bytes": compiled.metadata.shared,
        "atomics": len(re.findall(r"\b(atom|red)\.", ptx)),
        "slow_exponentials": ptx.count("ex2.approx.f32"),  # tl.exp2 gives the .ftz form
        "mma": ptx.count("mma.sync"),
        "wgmma": ptx.count("wgmma.mma_async"),
        "tf32": ".tf32" in ptx,
        "copies_ahead": ptx.count("cp.async.cg"),  # only 16 bytes at a time take this form
        "narrow_accesses": len(re.findall(r"\b(ld|st)\.global\.[bu](8|16)\b", ptx)),
    }
    print(json.dumps(facts))


def call_of(dtype, width, tokens, *options):
    dtype, width, tokens = getattr(torch, dtype), int(width), int(tokens)
    query, key, value = torch.empty(2, tokens, 3, 3, width, dtype=dtype).permute(2, 0, 3, 1, 4)  # as in timm
    masks = {
        "padding": torch.ones(2, 1, 1, tokens, dtype=torch.bool),
        "float-padding": torch.ones(2, 1, 1, tokens, dtype=dtype),
        "query-mask": torch.ones(2, 1, tokens, 1, dtype=torch.bool),
        "window": torch.ones(1, 1, tokens, tokens, dtype=torch.bool),
        "float-mask": torch.ones(2, 1, tokens, tokens, dtype=dtype),
        "learned": torch.ones(1, 3, tokens, tokens),
        "learned-keys": torch.ones(1, 3, 1, tokens),
    }
    mask = next((masks[option] for option in options if option in masks), None)
    seeds, rate = (torch.zeros(2, 3, 2, dtype=torch.int32), 0.1) if "dropout" in options else (None, 0.0)
    is_learned = any(option.startswith("learned") for option in options)
    return KernelCall(query, key, value, mask, seeds, rate, "causal" in options, width**-0.5, is_learned)


if __name__ == "__main__":
    os.environ["TRITON_DUMP_PTXAS_LOG"] = "1"
    JITFunction.run = compile_only
    for variant in sys.argv[1:]:
        architecture, *fields = variant.split(":")
        triton.runtime.driver.set_active(AbsentGpu(architecture))
        call = call_of(*fields)
        output, stats = launch.forward(call)
        launch.backward(call, output, output, stats)
