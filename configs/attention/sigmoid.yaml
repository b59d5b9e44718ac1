# A sigmoid in place of the softmax.
name: sigmoid
