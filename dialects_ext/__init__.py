"""The MLIR bindings, the `fuse` dialect, and the form of a program."""
