"""Chains of Triton kernels from public packages, called unmodified. Run `python -m corpus`."""
