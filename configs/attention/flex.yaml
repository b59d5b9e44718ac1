# torch's FlexAttention, with attention.score_mod=FILE:NAME and attention.mask_mod=FILE:NAME.
name: flex
