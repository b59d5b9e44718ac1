# A LayerNorm on each head's queries and keys.
name: qk_norm
