# Your function. Any other key goes to it as a keyword argument, such as attention.cap=30.
name: custom
fn: null  # pkg.module.name or path/file.py:name
label: null  # its name in reports; null: the function's
