# Your function or class, in attention.fn. Any other key goes to it as a keyword argument, such as attention.cap=30.
name: custom
