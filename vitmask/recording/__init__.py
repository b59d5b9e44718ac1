"""Recording a run, for vitmask's trainer and for a loop of your own.

`recorder.Recorder` writes the run directory. `watch` and the trainer tell it what happens, and hand it a
`replay.Replay` of a training pass whenever it has to probe the attention or trace a NaN.
"""
