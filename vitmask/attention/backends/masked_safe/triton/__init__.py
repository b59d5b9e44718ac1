"""The GPU kernel of `masked_safe`, in Triton: an online softmax over tiles, with no score matrix in memory.

Each program owns the block that it writes, so there are no atomic sums and the bits repeat. A dead query
or key is loaded as zeros, so what it holds cannot matter. An option that is off is compiled away.

    forward, backward   the kernels; start here
    masks               the survey of a mask, and the loop over the tiles that it leaves
    primitives          loads, stores and arithmetic on one tile
    launch, tiling      the host's side, and the tile sizes
"""
