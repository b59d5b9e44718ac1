# Each patch sees its neighbours; attention.size is the side of the window.
name: window
