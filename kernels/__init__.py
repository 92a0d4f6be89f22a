"""Triton kernels that users call directly."""
