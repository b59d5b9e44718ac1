# @package _global_
# Any images at data.root, with no recipe of their own.
data:
  name: folder
