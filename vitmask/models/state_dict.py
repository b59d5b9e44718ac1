from vitmask.models.loading import attention_heads as attention_heads  # FORWARD
from vitmask.models.loading import load_weights as load_weights  # FORWARD
