"""`masked_safe`: attention that masks cannot break.

`function` checks a call, `autograd` ties its two passes together, and `operators` runs them. `dispatch`
chooses their kernel: `triton` on a GPU, `cpu` in C, or `portable` in plain torch operations.
"""
