"""Running programs: on the CPU evaluator, through Triton, and from torch or JAX."""
