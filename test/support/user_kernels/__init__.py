"""Kernels written as users write them, in many styles, and torch oracles that share no code."""
