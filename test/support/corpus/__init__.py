"""Chains of Triton kernels from public packages, called unmodified. Run `python -m corpus`."""

from corpus import matmul_chains, producer_chains
from corpus.registry import CHAINS

__all__ = ["CHAINS", "matmul_chains", "producer_chains"]
