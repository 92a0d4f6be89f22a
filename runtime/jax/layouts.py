"""Which weights the kernels read with K contiguous, though their shape is `[K, N]`."""

from __future__ import annotations

from typing import Any

import jax
from jax.experimental.layout import Format, Layout

from opt_fuse.frontends.equations import IDENTITIES, Equation, Variable
from opt_fuse.frontends.jaxpr import Partition
from opt_fuse.frontends.xla_share import sizes_of
from opt_fuse.targets.cost.constants import constants_for
from opt_fuse.targets.cost.model import dram_microseconds
from opt_fuse.targets.cost.prediction import Gain, Prediction
from opt_fuse.targets.cost.problems import plain_matmul
from opt_fuse.targets.cost.ranking import best_tile
from opt_fuse.targets.gpus import Gpu

_stored: set[tuple[Any, ...]] = set()
"""A tracer has no layout, so a stored array is known again by its type and last two sizes. An array
that is taken for one costs a copy, and gives the same values."""


def _kind(array: Any) -> tuple[Any, ...] | None:
    if getattr(array, "ndim", 0) < 2 or array.dtype.itemsize > 1 or 1 in array.shape[-2:]:
        return None
    name = str(array.dtype)
    return (name, *array.shape[-2:]) if name == "int8" or name.startswith("float8") else None


def k_minor(tree: Any) -> Any:
    def store(leaf: Any) -> Any:
        if (kind := _kind(leaf)) is None:
            return leaf
        if isinstance(leaf, jax.core.Tracer):
            raise TypeError("k_minor stores arrays, so call it once, outside `jax.jit`")
        _stored.add(kind)
        if isinstance(leaf, jax.ShapeDtypeStruct) and leaf.sharding is None:
            return leaf
        leaf = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.numpy.asarray(leaf)
        order = (*range(leaf.ndim - 2), leaf.ndim - 1, leaf.ndim - 2)
        format = Format(Layout(major_to_minor=order), leaf.sharding)
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=format)
        return jax.device_put(leaf, format)

    return jax.tree.map(store, tree)


def stored_k_minor(avals: Any) -> frozenset[int]:
    """The positions of the arguments that `k_minor` has stored."""
    return frozenset(n for n, aval in enumerate(avals) if _kind(aval) in _stored)


def is_crosswise(aval: Any) -> bool:
    """Whether these may be weights that would have to be transposed."""
    return (kind := _kind(aval)) is not None and kind not in _stored


def worth_transposing(partition: Partition, gpu: Gpu) -> dict[Variable, Equation]:
    """The weights whose dot gains clearly more than a transpose on each call would take."""
    producers = {variable: eqn for eqn in partition.equations for variable in eqn.outputs}
    found = {}
    for dot in partition.equations:
        if dot.name != "dot_general" or dot.refusal or not all(map(_is_narrow, dot.inputs)):
            continue
        weights, (_, contracted) = dot.inputs[1], dot.original.params["dimension_numbers"][0]
        is_across = weights.aval.ndim - 1 not in contracted
        while (eqn := producers.get(weights)) and _keeps_columns(eqn):
            weights = eqn.inputs[0]
        is_given = weights in partition.arguments and _kind(weights.aval)
        if is_across and is_given and _gains(dot, gpu):
            found[weights] = dot
    return found


def _is_narrow(variable: Variable) -> bool:
    return bool(variable.aval.dtype.itemsize == 1)


def _keeps_columns(eqn: Equation) -> bool:
    is_view = eqn.name in {"reshape", *IDENTITIES} and not eqn.refusal
    return is_view and eqn.inputs[0].aval.shape[-1:] == eqn.outputs[0].aval.shape[-1:]


def _gains(dot: Equation, gpu: Gpu) -> bool:
    (batch, m, n, k), fit = sizes_of(dot), constants_for(gpu)
    kind = "int8" if "int" in str(dot.inputs[1].aval.dtype) else "float8_e4m3fn"
    as_it_is, turned = (
        best_tile(plain_matmul(m, n, batch * k, kind, kind, layout), gpu)[1]
        for layout in ("NN", "NT")
    )
    copy = fit.launch_microseconds + float(dram_microseconds(2 * batch * n * k, gpu, fit))
    return Gain.of(Prediction(turned + copy), Prediction(as_it_is), Prediction(), gpu).is_clear
