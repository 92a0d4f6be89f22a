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

from opt_fuse.dialects_ext.numerics.formats import E8M0, FORMATS, NIBBLES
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
_DTYPES = {row.numpy.name for row in (FORMATS | NIBBLES).values() if row is not E8M0}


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
class Equation:
    """A jaxpr's equation at one place where it is inlined."""

    original: Any
    inputs: list[Variable]
    outputs: list[Variable]
    frames: Any
    """Where in the user's code it is."""
    refusal: str = ""
    """Why XLA keeps it, or nothing if it is imported."""

    @property
    def name(self) -> str:
        return str(self.original.primitive.name)


class Partition:
    """The equations of a jaxpr with its calls inlined, each either imported or left with XLA."""

    def __init__(self, closed: Any, import_all: bool) -> None:
        self.inputs = [Variable(variable.aval) for variable in closed.jaxpr.invars]
        self.equations: list[Equation] = []
        self.known: set[Variable] = set()
        """Scalar constants and what follows from them alone. Both sides compute these."""
        self._arrays: list[Variable] = []
        self.outputs = self._inline(closed, self.inputs)
        self._drop_unused()
        self._leave_fringes(import_all)
        self.arguments = [each for each in self.inputs + self._arrays if each.is_storable]
        self.results = [each for each in self.outputs if each.is_storable]

    def crossing(self, variables: Sequence[Variable]) -> list[Variable]:
        """An equation's inputs or outputs that are operands or results of its placeholder."""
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

        for original in jaxpr.eqns:
            inputs = [read(atom) for atom in original.invars]
            if original.primitive.name in _CALLS:
                body = original.params.get("jaxpr") or original.params["call_jaxpr"]
                first = len(self.equations)
                outputs = self._inline(body, inputs)
                # JAX traces a library function once, so only its call knows the present caller.
                for eqn in self.equations[first:] if _is_library(body) else ():
                    eqn.frames = original.source_info.traceback
            else:
                outputs = [Variable(variable.aval) for variable in original.outvars]
                eqn = Equation(original, inputs, outputs, original.source_info.traceback)
                eqn.refusal = _refusal(eqn)
                if not eqn.refusal and eqn.name not in _REDUCTIONS and self.known >= {*inputs}:
                    self.known.update(outputs)
                self.equations.append(eqn)
            variables.update(zip(original.outvars, outputs, strict=True))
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
        for eqn in reversed(self.equations):
            if eqn.original.effects or not used.isdisjoint(eqn.outputs):
                used.update(eqn.inputs)
                kept.append(eqn)
        self.equations = kept[::-1]
        self._arrays = [variable for variable in self._arrays if variable in used]

    def _leave_fringes(self, import_all: bool) -> None:
        """Give XLA the ops beside its own that would only become small kernels here."""
        equations = [eqn for eqn in self.equations if self.known.isdisjoint(eqn.outputs)]
        producer = {variable: eqn for eqn in equations for variable in eqn.outputs}
        neighbours: dict[Equation, list[Equation]] = {eqn: [] for eqn in equations}
        for eqn in equations:
            for source in (producer[each] for each in eqn.inputs if each in producer):
                neighbours[eqn].append(source)
                neighbours[source].append(eqn)
        worthwhile = _REDUCTIONS | (_MAPS - {"convert_element_type"} if import_all else set())
        seen: set[Equation] = set()
        for start in equations:
            if start.refusal or start in seen:
                continue
            region = [start]
            seen.add(start)
            for eqn in region:
                joined = {other for other in neighbours[eqn] if not other.refusal} - seen
                region += joined
                seen |= joined
            beside_xla = any(other.refusal for eqn in region for other in neighbours[eqn])
            if beside_xla and not any(eqn.name in worthwhile for eqn in region):
                for eqn in region:
                    eqn.refusal = "XLA can fuse it with the ops that it already keeps"

    def _replay(self, *arrays: Any) -> list[Any]:
        values = dict(zip(self.arguments, arrays, strict=True))

        def read(variable: Variable) -> Any:
            if variable not in values:
                return np.asarray(variable.value, variable.aval.dtype)
            return values[variable]

        for number, eqn in enumerate(self.equations):
            with source_info_util.user_context(eqn.frames):
                if eqn.refusal:
                    inputs, outputs = self.crossing(eqn.inputs), self.crossing(eqn.outputs)
                    specs = [variable.spec for variable in outputs]
                    call = jax.ffi.ffi_call(PLACEHOLDER, specs, has_side_effect=True)
                    results = call(
                        *map(read, inputs),
                        step=np.int32(number),
                        name=eqn.name,
                        reason=eqn.refusal,
                    )
                else:
                    outputs, results = eqn.outputs, _bind(eqn, [*map(read, eqn.inputs)])
            values.update(zip(outputs, results, strict=True))
        return [jax.numpy.asarray(read(variable)) for variable in self.results]


def _is_library(body: Any) -> bool:
    source = getattr(body, "jaxpr", body).debug_info.func_src_info or ""
    return "-packages/" in source


def _refusal(eqn: Equation) -> str:
    if eqn.name not in _MAPS | _REDUCTIONS | _REINDEXING:
        return "it has no counterpart"
    for variable in (*eqn.inputs, *eqn.outputs):
        if not variable.is_storable:
            return f"no kernel can hold a {variable.aval.str_short()}"
    return ""


def _bind(eqn: Equation, inputs: list[Any]) -> list[Any]:
    """Apply an imported equation to arrays that belong to no mesh."""
    if eqn.name in _IDENTITIES:
        return inputs
    primitive, parameters = eqn.original.primitive, eqn.original.params
    unsharded = {key: None if "sharding" in key else value for key, value in parameters.items()}
    results = primitive.bind(*inputs, **unsharded)
    return list(results) if primitive.multiple_results else [results]
