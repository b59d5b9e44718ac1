# A learned bias for each offset between patches.
name: relative_bias
