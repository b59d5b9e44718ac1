# A sigmoid gate on the output, from the input.
name: gated
