# torch's fused function.
name: sdpa
kernel: null  # flash, efficient, cudnn or math; null lets torch choose
