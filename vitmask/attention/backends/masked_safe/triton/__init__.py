"""`masked_safe` for NVIDIA GPUs, in Triton: an online softmax over tiles, with no score matrix in memory.

Each program owns the block that it writes, so there are no atomic sums and the bits repeat. A dead query
or key is loaded as zeros, so what it holds cannot matter. An option that is off is compiled away.

Start with forward.py. launch.py is the host's side, and tiling.py has the sizes.
"""
