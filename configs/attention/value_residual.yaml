# Each layer's values, mixed with the first layer's; attention.share is the first layer's part.
name: value_residual
