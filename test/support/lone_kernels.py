"""Turns one Triton kernel into IR, and evaluates IR on NumPy arrays, with no host function."""

import numpy as np
from triton._C.libtriton import ir as triton_ir
from triton.compiler import ASTSource
from triton.compiler.compiler import make_backend

from opt_fuse.dialects_ext.builder import get_attribute
from opt_fuse.dialects_ext.host import kernels_of
from opt_fuse.dialects_ext.text.reader import parse_module
from opt_fuse.dialects_ext.text.shim import from_triton
from opt_fuse.runtime.evaluator import Memory, Pointer, evaluate_launch
from opt_fuse.targets.gpus import gpu_named

TRITON_TYPES = {
    "bool": "i1",
    "bfloat16": "bf16",
    "float8_e4m3fn": "fp8e4nv",
    "float8_e5m2": "fp8e5",
    **{f"float{bits}": f"fp{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
}


def triton_ir_of(kernel, types, target="h100", debug=False, **constants):
    """The text of a `.ttir` file. Pointers are aligned to 16 bytes."""
    names = [name for name in kernel.arg_names if name not in constants]
    given = dict(zip(names, types, strict=True))
    signature = {name: given.get(name, "constexpr") for name in kernel.arg_names}
    aligned = {
        (position,): [["tt.divisibility", 16]]
        for position, type_ in enumerate(signature.values())
        if type_.startswith("*")
    }
    gpu = gpu_named(target).triton_target()
    backend = make_backend(gpu)
    options = backend.parse_options({"debug": debug, "sanitize_overflow": False})
    context = triton_ir.context()
    triton_ir.load_dialects(context)
    backend.load_dialects(context)
    source = ASTSource(kernel, signature, constants, aligned)
    module = source.make_ir(
        gpu, options, backend.get_codegen_implementation(options), backend.get_module_map(), context
    )
    stages = {}
    backend.add_stages(stages, options, source.language)
    return str(stages["ttir"](module, {}))


def module_of(kernel, types, target="h100", **constants):
    text = triton_ir_of(kernel, types, target, **constants)
    return parse_module(from_triton(text), trusted=True)


def type_of(argument):
    if isinstance(argument, np.ndarray):
        return "*" + TRITON_TYPES[argument.dtype.name]
    return "fp32" if isinstance(argument, float) else "i32"


def pointer_to(array, written=True):
    return Pointer(Memory(array.reshape(-1).view(np.uint8), written))


def public_kernel(module):
    kernels = kernels_of(module).values()
    return next(op for op in kernels if get_attribute(op, "sym_visibility") != "private")


def evaluate_module(module, grid, *arguments, **options):
    """Arrays are changed in place."""
    converted = [pointer_to(x) if isinstance(x, np.ndarray) else x for x in arguments]
    evaluate_launch(public_kernel(module), grid, converted, **options)


def evaluate_kernel(kernel, grid, *arguments, **constants):
    evaluate_module(module_of(kernel, map(type_of, arguments), **constants), grid, *arguments)
