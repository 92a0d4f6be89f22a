"""Runs code for gfx942 on the emulator: a few lines of assembly, or a kernel of Triton's."""

import re

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from opt_fuse.runtime.emulator import Launch, emulate, read_kernel

_KERNEL = """
    .amdgcn_target "amdgcn-amd-amdhsa--gfx942"
    .text
snippet:
    s_load_dwordx4 s[96:99], s[0:1], 0x0
    s_mul_i32 s95, s2, {threads}
    v_add_lshl_u32 v255, s95, v0, 9
    s_waitcnt lgkmcnt(0)
    s_mov_b64 s[0:1], s[98:99]
{loads}
    s_waitcnt vmcnt(0)
{code}
    s_mov_b64 exec, -1
{stores}
    s_endpgm
    .section .rodata
    .amdhsa_kernel snippet
    .amdhsa_user_sgpr_kernarg_segment_ptr 1
{directives}
    .amdgpu_metadata
    - .offset: 0
      .size: 8
      .value_kind: global_buffer
    - .offset: 8
      .size: 8
      .value_kind: global_buffer
    .kernarg_segment_size: 16
    .private_segment_fixed_size: 16
"""


def execute(code, inputs=None, programs=1, waves=1, memory=None, settings=None, **directives):
    """The vector registers after these lines, which `;;` may separate, as registers × threads.

    `inputs` gives the first values of vector registers, where one of 64 bits fills two. v0 is the
    thread's number, s2 the program's, and s[0:1] the address of `memory`.
    """
    registers = np.zeros((programs * waves * 64, 128), np.uint32)
    loaded = []
    for first, values in (inputs or {}).items():
        values = np.resize(values, len(registers))
        words = values.view(np.uint32).reshape(len(registers), -1)
        registers[:, first : first + words.shape[1]] = words
        loaded += range(first, first + words.shape[1])
    named = [int(each) for each in re.findall(r"\bv(?:\[\d+:)?(\d+)", code)]
    text = _KERNEL.format(
        threads=64 * waves,
        loads="\n".join(f"global_load_dword v{n}, v255, s[96:97] offset:{4 * n}" for n in loaded),
        code=code.replace(";;", "\n"),
        stores="\n".join(
            f"global_store_dword v255, v{n}, s[96:97] offset:{4 * n}"
            for n in range(max(named, default=0) + 1)
        ),
        directives="\n".join(
            f".amdhsa_{name} {value}"
            for name, value in ({"float_denorm_mode_32": 3} | directives).items()
        ),
    )
    arrays = [registers, np.zeros(1) if memory is None else memory]
    parameters = [each.ctypes.data.to_bytes(8, "little") for each in arrays]
    launch = Launch((programs, 1, 1), 64 * waves, 1024, parameters)
    emulate(read_kernel(text), launch, [each.ravel().view(np.uint8) for each in arrays], settings)
    return np.ascontiguousarray(registers.T)


def pairs(registers, first, dtype=np.uint64):
    return np.ascontiguousarray(registers[first : first + 2].T).view(dtype)[:, 0]


def launch(kernel, grid, *arguments, edit=None, settings=None, options=None, **constants):
    """Compile a kernel of tensors and int32s, run it after any `edit`, and return its assembly."""
    types = [mangle_type(each) if torch.is_tensor(each) else "i32" for each in arguments]
    types += ["constexpr"] * len(constants)
    tensors = {at: each for at, each in enumerate(arguments) if torch.is_tensor(each)}
    hints = {(at,): [["tt.divisibility", 16], ["tt.pointer_range", 32]] for at in tensors}
    source = ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), constants, hints)
    binary = triton.compile(source, GPUTarget("hip", "gfx942", 64), options)
    assembly = binary.asm["amdgcn"]
    if edit:
        assembly = edit(assembly)
        assert assembly != binary.asm["amdgcn"], "the edit found nothing to change"
    parameters = [
        each.data_ptr().to_bytes(8, "little") if torch.is_tensor(each) else np.int32(each).tobytes()
        for each in arguments
    ]
    threads, shared = 64 * binary.metadata.num_warps, binary.metadata.shared
    described = Launch((*grid, 1, 1)[:3], threads, shared, parameters + [bytes(8)] * 2)
    buffers = [each.view(-1).view(torch.uint8).numpy() for each in tensors.values()]
    emulate(read_kernel(assembly), described, buffers, settings)
    return assembly
