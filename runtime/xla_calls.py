"""Runs the `fuse.xla` ops: StableHLO that `import-stablehlo` left as it was."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import mlir

from opt_fuse.dialects_ext.bindings import ir, new_context, ops_in
from opt_fuse.dialects_ext.builder import create
from opt_fuse.dialects_ext.numerics.formats import NIBBLES, format_named
from opt_fuse.dialects_ext.stablehlo import pack_nibbles
from opt_fuse.runtime.host_plan import XlaStep
from opt_fuse.support.errors import InvalidProgram


def is_packed(dtype: Any) -> bool:
    return any(row.numpy == dtype for row in NIBBLES.values())


def spec_of_tensor(type_: ir.Type) -> Any:
    name = str(type_.element_type)
    return jax.ShapeDtypeStruct(tuple(type_.shape), format_named(name, name in NIBBLES).numpy)


def signature(step: XlaStep) -> list[Any]:
    """The shape and type of each operand, as XLA sees it."""
    try:
        module = ir.Module.parse(step.stablehlo, new_context())
        main = ops_in(module.body)[0].attributes["function_type"].value
        return [spec_of_tensor(type_) for type_ in (*main.inputs, *main.results)]
    except (ir.MLIRError, LookupError, AttributeError) as error:
        message = f"'fuse.xla' does not hold a StableHLO function: {error}"
        raise InvalidProgram(message, step.where) from None


def trace_xla_step(step: XlaStep, inputs: Sequence[Any]) -> Sequence[Any]:
    if step.equation is not None:
        message = "this part of a traced function runs only in its `opt_fuse.jax.fuse` wrapper"
        raise InvalidProgram(message, step.where)
    results = signature(step)[len(inputs) :]
    avals = tuple(jax.core.ShapedArray(spec.shape, spec.dtype) for spec in results)
    return list(_stablehlo_p.bind(*inputs, text=step.stablehlo, avals=avals))


def run_xla_step(step: XlaStep, arrays: Sequence[Any]) -> None:
    """Run on NumPy arrays, one for each operand, and change those that the step writes."""
    count = len(step.reads)
    inputs = [_unpacked(*pair) for pair in zip(arrays[:count], signature(step), strict=False)]
    with jax.default_device(jax.devices("cpu")[0]), jax.enable_x64(True):
        results = jax.jit(lambda *inputs: trace_xla_step(step, inputs))(*inputs)
    for destination, result in zip(arrays[count:], map(np.asarray, results), strict=True):
        destination[...] = (
            pack_nibbles(result).reshape(destination.shape) if is_packed(result.dtype) else result
        )


def _unpacked(array: Any, spec: Any) -> Any:
    if not is_packed(spec.dtype):
        return array
    nibbles = np.stack([array, array >> 4], -1).ravel()
    return (nibbles[: spec.size] & 15).view(spec.dtype).reshape(spec.shape)


def _lower(context: Any, *operands: ir.Value, text: str, avals: Any) -> Sequence[ir.Value]:
    module = ir.Module.parse(text)
    results = ops_in(module.body)[0].attributes["function_type"].value.results
    target = context.module_context
    name = mlir.merge_mlir_modules(target.module, "xla_part", module, target.symbol_table)
    return list(
        create("func.call", operands, results, {"callee": ir.FlatSymbolRefAttr.get(name)}).results
    )


_stablehlo_p = core.Primitive("opt_fuse_stablehlo")
_stablehlo_p.multiple_results = True
_stablehlo_p.def_abstract_eval(lambda *_, text, avals: avals)
mlir.register_lowering(_stablehlo_p, _lower)
