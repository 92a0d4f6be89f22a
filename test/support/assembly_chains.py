"""Chains of `rounding_chains` steps that, between them, use each sequence of inline assembly."""

from opt_fuse.dialects_ext.host import kernels_of
from opt_fuse.dialects_ext.text.reader import parse_module
from opt_fuse.passes.pipeline import default_pipeline, run_pipeline

ROUND = ("round",)
SATURATE = [("nan", 0), ROUND, ("maxnumf", -128), ("minnumf", 127), ("fptosi", "i8")]
CHAINS = {
    "signed pack": SATURATE,
    "unsigned pack": [("nan", 0), ROUND, ("maxnumf", 0), ("minnumf", 255), ("fptoui", "i8")],
    "through bf16": [("truncf", "bf16"), ("extf", "f32"), *SATURATE],
    "NaN to the low limit": [ROUND, ("maxnumf", -127), ("minnumf", 127), ("fptosi", "i8")],
    "NaN to the high limit": [ROUND, ("minnumf", 7), ("maxnumf", -8), ("fptosi", "i32")],
}


def legalized(text, gpu, inline_asm=True):
    """A lone kernel after the default pipeline, and before it the module that keeps it alive."""
    module = parse_module(text, trusted=True)
    run_pipeline(module, default_pipeline(inline_asm=inline_asm), gpu.name)
    (kernel,) = kernels_of(module).values()
    return module, kernel
