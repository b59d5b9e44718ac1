# Our own forward and backward, which masks cannot break.
name: masked_safe
