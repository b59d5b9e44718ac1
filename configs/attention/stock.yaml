# The model as it is, with nothing swapped. It also serves a model with no attention.
name: stock
