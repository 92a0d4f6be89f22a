"""A traced JAX function as StableHLO, with a placeholder for each equation that XLA keeps.

How JAX lowers a collective, a callback or a sort depends on the platform and on the mesh around
it. So those equations are never lowered here: they run later, where the function is called.
"""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend import core, source_info_util

from opt_fuse.dialects_ext.numerics.formats import FORMATS
from opt_fuse.dialects_ext.stablehlo import PLACEHOLDER

FUSED_PRIMITIVE = "opt_fuse"

_CALLS = {
    *("jit", "pjit", "closed_call", "core_call", "checkpoint", "remat2"),
    *("custom_jvp_call", "custom_vjp_call", FUSED_PRIMITIVE),
}
_IDENTITIES = {"pvary", "copy", "stop_gradient", "name"}
_REINDEXING = {
    *("broadcast_in_dim", "concatenate", "iota", "pad", "reshape", "rev", "slice", "split"),
    *("squeeze", "stack", "tile", "transpose", "unstack", *_IDENTITIES),
}
_REDUCTIONS = {
    *("dot_general", "reduce_sum", "reduce_max", "reduce_min"),
    *("reduce_and", "reduce_or", "reduce_xor"),
}
_MAP_NAMES = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bitcast_convert_type cbrt ceil clamp
    convert_element_type cos cosh div eq erf erfc exp exp2 expm1 floor fma ge gt integer_pow
    is_finite le log log1p logistic lt max min mul ne neg not or pow rem round rsqrt select_n
    shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square sub tan tanh xor
"""
_MAPS = set(_MAP_NAMES.split())
_DTYPES = {row.numpy.name for row in FORMATS.values() if row.mantissa_bits != 0} | {"int4", "uint4"}


@dataclass(eq=False)
class Variable:
    aval: Any
    value: Any = None
    """A constant's value."""

    @property
    def is_storable(self) -> bool:
        """Whether a program's buffer can hold it."""
        shape = getattr(self.aval, "shape", None)
        return (
            isinstance(self.aval, jax.core.ShapedArray)
            and str(self.aval.dtype) in _DTYPES
            and all(isinstance(size, int) and size > 0 for size in shape or ())
        )

    @property
    def spec(self) -> Any:
        return jax.ShapeDtypeStruct(self.aval.shape, self.aval.dtype)


@dataclass(eq=False)
class Step:
    """One execution of an equation."""

    equation: Any
    inputs: list[Variable]
    outputs: list[Variable]
    frames: Any
    """Where in the user's code it is."""
    refusal: str = ""
    """Why XLA keeps it, or nothing if it is imported."""

    @property
    def name(self) -> str:
        return str(self.equation.primitive.name)


class Partition:
    """The equations of a jaxpr with its calls inlined, each either imported or left with XLA."""

    def __init__(self, closed: Any, import_all: bool) -> None:
        self.inputs = [Variable(variable.aval) for variable in closed.jaxpr.invars]
        self.steps: list[Step] = []
        self.known: set[Variable] = set()
        """Scalar constants and what follows from them alone. Both sides compute these."""
        self._arrays: list[Variable] = []
        self.outputs = self._inline(closed, self.inputs)
        self._drop_unused()
        self._leave_fringes(import_all)
        self.arguments = [each for each in self.inputs + self._arrays if each.is_storable]
        self.results = [each for each in self.outputs if each.is_storable]

    def crossing(self, variables: Sequence[Variable]) -> list[Variable]:
        """Those of a step's inputs or outputs that are operands or results of its placeholder."""
        return [each for each in variables if each.is_storable and each not in self.known]

    def stablehlo(self) -> str:
        """The function from `arguments` to `results`."""
        specs = [variable.spec for variable in self.arguments]
        has_64_bits = jax.config.jax_enable_x64

        def lower() -> str:
            with jax.enable_x64(has_64_bits):
                traced = jax.jit(self._replay, keep_unused=True).trace(*specs)
                return str(traced.lower(lowering_platforms=("cuda",)).as_text(debug_info=True))

        # JAX keeps the caller's mesh and axes by thread, and this function belongs to neither.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(lower).result()

    def _inline(self, closed: Any, arguments: Sequence[Variable]) -> list[Variable]:
        jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        variables = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, value in zip(jaxpr.constvars, consts, strict=True):
            variables[variable] = self._constant(variable.aval, value)

        def read(atom: Any) -> Variable:
            is_literal = isinstance(atom, core.Literal)
            return self._constant(atom.aval, atom.val) if is_literal else variables[atom]

        for equation in jaxpr.eqns:
            inputs = [read(atom) for atom in equation.invars]
            if equation.primitive.name in _CALLS:
                body = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
                first = len(self.steps)
                outputs = self._inline(body, inputs)
                # JAX traces a library function once, so only its call knows the present caller.
                for step in self.steps[first:] if _is_library(body) else ():
                    step.frames = equation.source_info.traceback
            else:
                outputs = [Variable(variable.aval) for variable in equation.outvars]
                step = Step(equation, inputs, outputs, equation.source_info.traceback)
                step.refusal = _refusal(step)
                if not step.refusal and step.name not in _REDUCTIONS and self.known >= {*inputs}:
                    self.known.update(outputs)
                self.steps.append(step)
            variables.update(zip(equation.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _constant(self, aval: Any, value: Any) -> Variable:
        variable = Variable(aval, value)
        if variable.is_storable and not aval.shape:
            self.known.add(variable)
        else:
            self._arrays.append(variable)
        return variable

    def _drop_unused(self) -> None:
        used, kept = set(self.outputs), []
        for step in reversed(self.steps):
            if step.equation.effects or not used.isdisjoint(step.outputs):
                used.update(step.inputs)
                kept.append(step)
        self.steps = kept[::-1]
        self._arrays = [variable for variable in self._arrays if variable in used]

    def _leave_fringes(self, import_all: bool) -> None:
        """Give XLA the ops beside its own that would only become small kernels here."""
        steps = [step for step in self.steps if self.known.isdisjoint(step.outputs)]
        producer = {variable: step for step in steps for variable in step.outputs}
        neighbours: dict[Step, list[Step]] = {step: [] for step in steps}
        for step in steps:
            for source in (producer[each] for each in step.inputs if each in producer):
                neighbours[step].append(source)
                neighbours[source].append(step)
        worthwhile = _REDUCTIONS | (_MAPS - {"convert_element_type"} if import_all else set())
        seen: set[Step] = set()
        for start in steps:
            if start.refusal or start in seen:
                continue
            region = [start]
            seen.add(start)
            for step in region:
                joined = {other for other in neighbours[step] if not other.refusal} - seen
                region += joined
                seen |= joined
            beside_xla = any(other.refusal for step in region for other in neighbours[step])
            if beside_xla and not any(step.name in worthwhile for step in region):
                for step in region:
                    step.refusal = "XLA can fuse it with the ops that it already keeps"

    def _replay(self, *arrays: Any) -> list[Any]:
        values = dict(zip(self.arguments, arrays, strict=True))

        def read(variable: Variable) -> Any:
            if variable not in values:
                return np.asarray(variable.value, variable.aval.dtype)
            return values[variable]

        for number, step in enumerate(self.steps):
            with source_info_util.user_context(step.frames):
                if step.refusal:
                    inputs, outputs = self.crossing(step.inputs), self.crossing(step.outputs)
                    specs = [variable.spec for variable in outputs]
                    call = jax.ffi.ffi_call(PLACEHOLDER, specs, has_side_effect=True)
                    results = call(
                        *map(read, inputs),
                        step=np.int32(number),
                        name=step.name,
                        reason=step.refusal,
                    )
                else:
                    outputs, results = step.outputs, _bind(step, [*map(read, step.inputs)])
            values.update(zip(outputs, results, strict=True))
        return [jax.numpy.asarray(read(variable)) for variable in self.results]


def _is_library(body: Any) -> bool:
    source = getattr(body, "jaxpr", body).debug_info.func_src_info or ""
    return "-packages/" in source


def _refusal(step: Step) -> str:
    if step.name not in _MAPS | _REDUCTIONS | _REINDEXING:
        return "it has no counterpart"
    for variable in (*step.inputs, *step.outputs):
        if not variable.is_storable:
            return f"no kernel can hold a {variable.aval.str_short()}"
    return ""


def _bind(step: Step, inputs: list[Any]) -> list[Any]:
    """Apply an imported equation to arrays that belong to no mesh."""
    if step.name in _IDENTITIES:
        return inputs
    primitive, parameters = step.equation.primitive, step.equation.params
    unsharded = {key: None if "sharding" in key else value for key, value in parameters.items()}
    results = primitive.bind(*inputs, **unsharded)
    return list(results) if primitive.multiple_results else [results]
