"""Fewer, faster Triton kernels that give the same bits."""
