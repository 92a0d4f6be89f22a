"""An emulator of AMDGCN for gfx942, from AMD's "Instinct MI300" manual of the instruction set."""

from opt_fuse.runtime.emulator.amdgcn.kernel import AmdgcnKernel

__all__ = ["AmdgcnKernel"]
