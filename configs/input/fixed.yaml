# Square crops.
name: fixed
