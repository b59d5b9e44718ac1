# Square crops.
name: fixed
mask_queries: false
