"""The two JAX primitives, and their rules for each transformation.

`fused_p` holds the original function and stays that function under every transformation. Only
when JAX lowers it, and the shapes and the platform are final, does it become kernels.
"""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from opt_fuse.frontends.jaxpr import FUSED_PRIMITIVE
from opt_fuse.runtime.jax.host_tracer import HostTracer, UnsupportedInJax
from opt_fuse.runtime.jax.layouts import stored_k_minor
from opt_fuse.runtime.jax.plan import Options, Placement, Plan, plain
from opt_fuse.runtime.jax.registration import is_present, register
from opt_fuse.support.errors import OptFuseError
from opt_fuse.targets.detection import present_gpu
from opt_fuse.targets.gpus import DEFAULT_TARGET, Gpu, gpu_named

_DEFAULT_TARGETS = {"cuda": DEFAULT_TARGET, "rocm": "mi300x"}


class FusionWarning(UserWarning):
    """A function, or its dots and reductions, stay with XLA because no kernel can be made."""


def target_for(platform: str, target: str | None) -> Gpu:
    """The given target if it suits the platform, else the GPU that is present, else a default."""
    default = gpu_named(_DEFAULT_TARGETS.get(platform, DEFAULT_TARGET))

    def suits(gpu: Gpu) -> bool:
        return platform not in _DEFAULT_TARGETS or gpu.arch.backend == default.arch.backend

    if target is not None and suits(gpu_named(target)):
        return gpu_named(target)
    present = present_gpu()
    return present if present and suits(present) else default


def _primitive(name: str, lower: Callable[..., Any]) -> Any:
    """`lower(platform, context, *arrays, **parameters)` traces the primitive's custom calls."""
    primitive = core.Primitive(name)
    primitive.multiple_results = True

    def run_eagerly(*arrays: Any, **parameters: Any) -> Any:
        with jax.disable_jit(False):
            return jax.jit(functools.partial(primitive.bind, **parameters))(*arrays)

    def lower_for(platform: str, context: Any, *operands: Any, **parameters: Any) -> Any:
        if is_present(platform):
            register(platform)
        trace = functools.partial(lower, platform, context, **parameters)
        return mlir.lower_fun(lambda *arrays: trace(*arrays))(context, *operands)

    primitive.def_impl(run_eagerly)
    for platform in ("cpu", *_DEFAULT_TARGETS):
        mlir.register_lowering(primitive, functools.partial(lower_for, platform), platform)
    return primitive


_plans: weakref.WeakKeyDictionary[Any, dict[tuple[Gpu, Options, Placement], Plan]] = (
    weakref.WeakKeyDictionary()
)


def plan_for(jaxpr: Any, gpu: Gpu, options: Options, may_be_sharded: bool = False) -> Plan:
    plans = _plans.setdefault(jaxpr, {})
    key = gpu, options, Placement(stored_k_minor(jaxpr.in_avals), may_be_sharded)
    if key not in plans:
        plans[key] = Plan(jaxpr, *key)
    return plans[key]


def _may_be_sharded(context: Any) -> bool:
    """Whether XLA will spread the operands over devices in a way that their types do not show."""
    axes = context.module_context.axis_context
    if mesh := getattr(axes, "mesh", None):
        kinds = zip(mesh.shape.items(), mesh.axis_types, strict=True)
        free = [
            size
            for (name, size), kind in kinds
            if kind == jax.sharding.AxisType.Auto and name not in axes.manual_axes
        ]
        return max(free, default=1) > 1
    meshes = [aval.sharding.mesh for aval in context.avals_in]
    is_typed = any(not mesh.empty and mesh.are_all_axes_explicit for mesh in meshes)
    return getattr(axes, "num_devices", 1) > 1 and not is_typed


def closed_body(body: Any) -> Any:
    return body if isinstance(body, core.ClosedJaxpr) else core.ClosedJaxpr(body, ())


def without_constants(closed: Any) -> tuple[Any, list[Any]]:
    """A traced function that takes what it closed over as its last arguments, and those values."""
    jaxpr = closed.jaxpr
    names = jaxpr.debug_info._replace(arg_names=None)
    inputs = [*jaxpr.invars, *jaxpr.constvars]
    flat = core.Jaxpr((), inputs, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, names)
    return core.ClosedJaxpr(flat, ()), list(closed.consts)


def _lower_fused(platform: str, context: Any, *arrays: Any, jaxpr: Any, options: Options) -> Any:
    def fuse_body(body: Any) -> Any:
        closed = closed_body(body)
        inner, old = without_constants(closed)[0], closed.jaxpr
        results = [core.Var(aval) for aval in closed.out_avals]
        parameters = {"jaxpr": inner, "options": options}
        call = core.new_jaxpr_eqn(inner.jaxpr.invars, results, fused_p, parameters, old.effects)
        new = old.replace(eqns=[call], outvars=results)
        return core.ClosedJaxpr(new, closed.consts) if closed is body else new

    gpu = target_for(platform, options.target)
    try:
        plan = plan_for(jaxpr, gpu, options, _may_be_sharded(context))
        if platform != "cpu":
            plan.program.compile()
    except (OptFuseError, RecursionError) as error:
        warnings.warn(f"the function stays with XLA: {error}", FusionWarning, stacklevel=1)
        return core.jaxpr_as_fun(jaxpr)(*arrays)
    if why := plan.partition.loss:
        warnings.warn(f"a part of the function stays with XLA: {why}", FusionWarning, stacklevel=1)
    return plan.trace(None if platform == "cpu" else gpu, arrays, fuse_body)


fused_p = _primitive(FUSED_PRIMITIVE, _lower_fused)
fused_p.def_effectful_abstract_eval(lambda *_, jaxpr, **__: (jaxpr.out_avals, jaxpr.effects))
# Any other platform runs the original.
mlir.register_lowering(
    fused_p, mlir.lower_fun(lambda *arrays, jaxpr, **_: core.jaxpr_as_fun(jaxpr)(*arrays))
)


def _batch_fused(axis: Any, arrays: Any, axes: Any, *, jaxpr: Any, options: Options) -> Any:
    """Batch the original and fuse that, so that a batch is still one launch."""
    if all(each is None for each in axes) and not jaxpr.effects:
        return fused_p.bind(*arrays, jaxpr=jaxpr, options=options), [None] * len(jaxpr.out_avals)
    batched = jax.vmap(
        core.jaxpr_as_fun(jaxpr),
        in_axes=tuple(axes),
        axis_name=axis.name,
        axis_size=axis.size,
        spmd_axis_name=axis.spmd_name,
    )
    jaxpr, constants = without_constants(jax.make_jaxpr(batched)(*arrays))
    results = fused_p.bind(*arrays, *constants, jaxpr=jaxpr, options=options)
    return results, [0] * len(results)


def _differentiate_fused(primals: Any, tangents: Any, *, jaxpr: Any, options: Options) -> Any:
    """The kernels give the values and the residuals, and XLA the derivatives from those."""
    moving = [n for n, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    given = [tangents[n] for n in moving]
    if (found := _linearized(jaxpr, primals, moving, options)) is None:
        original = _of_some(jaxpr, primals, moving)
        values, derivatives = jax.jvp(original, [primals[n] for n in moving], given)
    else:
        values, derivatives = found[0], found[1](*given)
    return values, [
        ad.Zero(aval.to_tangent_aval()) if derivative.dtype == jax.dtypes.float0 else derivative
        for aval, derivative in zip(jaxpr.out_avals, derivatives, strict=True)
    ]


def _linearized(jaxpr: Any, primals: Any, moving: Sequence[int], options: Options) -> Any:
    """The values and their linear map. None if the two cannot be computed apart."""

    def forward(*arrays: Any) -> Any:
        return jax.linearize(_of_some(jaxpr, arrays, moving), *(arrays[n] for n in moving))

    # The linear map may run a loop or a checkpoint again, and with it a callback.
    if any(type(effect).__name__ != "NamedAxisEffect" for effect in jaxpr.effects):
        return None
    try:
        closed, shapes = jax.make_jaxpr(forward, return_shape=True)(*primals)
    except ValueError:  # A custom rule computes a value from a tangent.
        return None
    linearized, constants = without_constants(closed)
    results = fused_p.bind(*primals, *constants, jaxpr=linearized, options=options)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _transpose_fused(cotangents: Any, *arrays: Any, jaxpr: Any, options: Options) -> Any:
    linear = [n for n, array in enumerate(arrays) if ad.is_undefined_primal(array)]
    transposed = jax.linear_transpose(
        _of_some(jaxpr, arrays, linear), *(arrays[n].aval for n in linear)
    )
    results = dict(zip(linear, transposed([*map(ad.instantiate_zeros, cotangents)]), strict=True))
    return [results.get(n) for n in range(len(arrays))]


def _of_some(jaxpr: Any, arrays: Sequence[Any], positions: Sequence[int]) -> Callable[..., Any]:
    """The original as a function of some of its arguments, with the others held."""

    def original(*chosen: Any) -> Any:
        given = dict(enumerate(arrays)) | dict(zip(positions, chosen, strict=True))
        return core.jaxpr_as_fun(jaxpr)(*given.values())

    return original


ad.primitive_transposes[fused_p] = _transpose_fused
batching.fancy_primitive_batchers[fused_p] = _batch_fused
ad.primitive_jvps[fused_p] = _differentiate_fused


def _lower_program(platform: str, _: Any, *arrays: Any, tracer: HostTracer, target: str) -> Any:
    """A saved program's target says what it was tiled for, and not where it runs."""
    present, gpu = present_gpu(), None if platform == "cpu" else target_for(platform, target)
    if gpu and present and present.arch.backend == gpu.arch.backend:
        gpu = present
    return tracer.trace(gpu, [plain(array) for array in arrays])


def _program_results(*avals: Any, tracer: HostTracer, target: str) -> Sequence[Any]:
    """Inside a `shard_map`, each result varies along the axes that any argument does."""
    varying = frozenset().union(*(aval.manual_axis_type.varying for aval in avals))
    kind = jax.sharding.ManualAxisType(varying=varying)
    whole = jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P())
    return [
        jax.core.ShapedArray(spec.shape, spec.dtype, sharding=whole, manual_axis_type=kind)
        for spec in tracer.output_specs
    ]


def _batch_program(arrays: Any, axes: Any, **parameters: Any) -> Any:
    """A program has fixed shapes, so it runs once for each element of the batch."""
    mapped = {n: jax.numpy.moveaxis(arrays[n], a, 0) for n, a in enumerate(axes) if a is not None}
    results = lax.map(
        lambda one: program_p.bind(*(dict(enumerate(arrays)) | one).values(), **parameters), mapped
    )
    return results, [0] * len(results)


def _refuse_derivative(*_: Any, **__: Any) -> Any:
    raise UnsupportedInJax(
        "a program of kernels has no derivative; give `call(program)` one with jax.custom_vjp"
    )


program_p = _primitive("opt_fuse_program", _lower_program)
program_p.def_abstract_eval(_program_results)
batching.primitive_batchers[program_p] = _batch_program
ad.primitive_jvps[program_p] = _refuse_derivative
