# sdpa from weights moved by one unit in the last place: how far rounding alone moves a curve.
name: control
kernel: null
