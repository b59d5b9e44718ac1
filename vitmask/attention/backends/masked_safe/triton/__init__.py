"""`masked_safe` for NVIDIA GPUs, in Triton."""
