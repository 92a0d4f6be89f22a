"""Layers whose stages are torch operators or Triton kernels. Eager torch is their oracle."""

from fuzzer.mixed.stages import generate

__all__ = ["generate"]
