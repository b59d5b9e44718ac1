# A learned logit that lets a head attend to nothing.
name: sinks
