"""Layers with indices that are data: gathers, scatters, routed dots, and block-scaled dots."""

from fuzzer.routing.stages import generate

__all__ = ["generate"]
