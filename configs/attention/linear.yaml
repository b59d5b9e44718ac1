# A kernel feature map in place of the softmax.
name: linear
