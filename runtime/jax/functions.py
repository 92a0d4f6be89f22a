"""What `opt_fuse.jax.fuse` and `opt_fuse.jax.call` return."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from opt_fuse.dialects_ext.stablehlo import is_stablehlo
from opt_fuse.runtime.arguments import ArgumentError, to_numpy
from opt_fuse.runtime.jax.host_tracer import HostTracer
from opt_fuse.runtime.jax.overview import FunctionProgram
from opt_fuse.runtime.jax.plan import Options
from opt_fuse.runtime.jax.primitives import (
    fused_p,
    program_p,
    target_for,
    without_constants,
)
from opt_fuse.runtime.program import Program

_TRACED = (jax.Array, jax.ShapeDtypeStruct, np.ndarray, np.generic, float, complex)


class FusedFunction:
    """A JAX function that runs as fused kernels.

    Like a function under `jax.jit`, it is traced once for each set of shapes and types. Arrays and
    floats are traced. Any other leaf of the arguments is static, and must be hashable.
    """

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, options

        def fused(static: Any, *arrays: Any) -> Any:
            jaxpr, constants, structure = self._trace(static, arrays)
            results = fused_p.bind(*arrays, *constants, jaxpr=jaxpr, options=options)
            return jax.tree.unflatten(structure, results)

        self._jitted = jax.jit(fused, static_argnums=0)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        static, arrays = _split(args, kwargs)
        return self._jitted(static, *arrays)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def program(self, *args: Any, **kwargs: Any) -> Program:
        """The optimized program for these arguments, which may be `jax.ShapeDtypeStruct`s.

        It takes the arguments' arrays in order, and then those that the function closed over.
        """
        jaxpr, _, _ = self._trace(*_split(args, kwargs))
        return FunctionProgram(jaxpr, target_for("cpu", self._options.target), self._options)

    def _trace(self, static: Any, arrays: Sequence[Any]) -> tuple[Any, list[Any], Any]:
        structure, leaves = static

        def flat(*traced: Any) -> Any:
            pending = iter(traced)
            merged = [next(pending) if leaf is None else leaf[1] for leaf in leaves]
            args, kwargs = jax.tree.unflatten(structure, merged)
            return self._function(*args, **kwargs)

        closed, shapes = jax.make_jaxpr(flat, return_shape=True)(*arrays)
        return *without_constants(closed), jax.tree.structure(shapes)


def _split(args: Any, kwargs: Any) -> tuple[Any, list[Any]]:
    """What is static about some arguments, as one hashable value, and the leaves to trace."""
    leaves, structure = jax.tree.flatten((args, kwargs))
    # The type tells True from 1.
    static = tuple(None if isinstance(leaf, _TRACED) else (type(leaf), leaf) for leaf in leaves)
    return (structure, static), [leaf for leaf in leaves if isinstance(leaf, _TRACED)]


def program_function(program: Program) -> Callable[..., Any]:
    """A program as a JAX function of its arguments."""
    with program.lock:
        is_raised = any(op.name == "fuse.group" for op in program.host.ops)
        has_kernels = not is_raised and not is_stablehlo(program.module)
    program = program if has_kernels else program.optimize()
    tracer = HostTracer(program)
    captured = [to_numpy(tensor) for tensor in program.captured]
    bind = jax.jit(functools.partial(program_p.bind, tracer=tracer, target=program.target))

    def call(*args: Any) -> Any:
        arrays = jax.tree.leaves(args)
        if len(arrays) + len(captured) == len(tracer.argument_specs):
            arrays += captured
        _check(arrays, tracer)
        outputs = bind(*arrays)
        return program.host_plan.nested(outputs) if outputs or program.host_plan.structure else ()

    return call


def _check(arrays: Sequence[Any], tracer: HostTracer) -> None:
    specs = tracer.argument_specs
    if len(arrays) != len(specs):
        raise ArgumentError(f"the program takes {len(specs)} arrays, not {len(arrays)}")
    for spec in (*specs, *tracer.output_specs):
        if jax.dtypes.canonicalize_dtype(spec.dtype) != spec.dtype:
            raise ArgumentError(f"the program takes or returns {spec.dtype}; set jax_enable_x64")
    for position, (array, spec) in enumerate(zip(arrays, specs, strict=True)):
        given = jax.typeof(array)
        if (given.shape, given.dtype) != (spec.shape, spec.dtype):
            raise ArgumentError(
                f"argument {position} is {given.dtype}{list(given.shape)}, "
                f"but the program is for {spec.dtype}{list(spec.shape)}"
            )
