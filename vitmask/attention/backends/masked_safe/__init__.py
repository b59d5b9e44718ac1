"""`masked_safe`: attention that masks cannot break.

`function` checks a call, `operators` runs its two passes, and `dispatch` chooses the kernel for them:
`triton` on a GPU, `cpu` in C, or `portable` in plain torch operations.
"""
