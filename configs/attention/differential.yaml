# The difference of two softmax maps.
name: differential
