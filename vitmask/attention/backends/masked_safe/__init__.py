"""`masked_safe`: softmax attention that masks cannot break, with its own forward and backward kernels.

A call goes through these modules in order:

    function    checks the arguments, and reshapes them to four dimensions
    autograd    gives the result its place in torch's graph
    operators   runs a pass, as one operator wherever torch traces or compiles
    dispatch    chooses the fastest kernel that takes the call and passes its self-test
    kernel      is the interface of the three kernels: `triton` for GPUs, `cpu` in C, and `portable` in torch

`onnx` takes the place of the last three in an ONNX export, and `flops` counts the operators for torch.
"""
