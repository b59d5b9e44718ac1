# @package _global_
# Every built-in variant beside sdpa, on the bundled sample.
#   vitmask train -m experiment=variants
# docs/comparing.md has what it showed.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      attention: sdpa,differential,gated,sinks,relative_bias,window,sigmoid,softcap,linear,rope,qk_norm,value_residual
      seed: 0,1,2
