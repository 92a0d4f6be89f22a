"""Compiles one file for each vendor with nothing but Triton, and prints the assembly."""

import sys

import triton
from triton.backends.compiler import GPUTarget

print(triton.compile(sys.argv[1], target=GPUTarget("cuda", 90, 32)).asm["ptx"])
print(triton.compile(sys.argv[2], target=GPUTarget("hip", "gfx942", 64)).asm["amdgcn"])
