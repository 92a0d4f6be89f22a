"""A differential fuzzer: random chains of Triton kernels, original against optimized.

Run `python -m fuzzer --help`.
"""
