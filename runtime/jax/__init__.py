"""Programs inside JAX functions: primitives, their lowering to custom calls, and the handlers."""
