# Rotary position embedding of queries and keys; attention.mixed=true learns its frequencies.
name: rope
