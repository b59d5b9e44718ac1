from vitmask.attention.softmax import attention_scores, mask_as_bias  # FORWARD
