"""The one comparison of the numerics contract: what each output promises, and the check of it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.builder import get_attribute
from opt_fuse.dialects_ext.effects import effects_of
from opt_fuse.dialects_ext.formats import format_of
from opt_fuse.dialects_ext.host import HostFunction, Launch, Storage, kernels_of
from opt_fuse.passes.analysis import bounds
from opt_fuse.passes.analysis.bounds import Bound
from opt_fuse.passes.analysis.propagation import bounds_written

_SHORTEST_ROW = 32
"""A shorter row may cancel everywhere by chance, so the whole output sets its magnitude."""

_PACKED_SHARE = 1 / 8


@dataclass(frozen=True)
class Guarantee:
    """What the contract promises of one output. The default promises the same bits."""

    kind: Literal["result", "argument"] = "result"
    """An `argument` is one that the program writes in place."""
    position: int = 0
    """Among the host function's results, or its arguments."""
    tolerance: float = 0.0
    """The distance allowed, relative to the largest magnitude in the element's row."""
    reasons: tuple[str, ...] = ()
    packed: bool = False
    """The elements hold several codes each, so only the number that differ is checked."""

    @property
    def exact(self) -> bool:
        return not self.reasons

    @property
    def name(self) -> str:
        return f"{self.kind} {self.position}"

    def __str__(self) -> str:
        if self.exact:
            return f"{self.name} is exact"
        return (
            f"{self.name} is bounded (one step, or {self.tolerance:.2g} of its row's largest "
            f"value): it depends on {'; and on '.join(self.reasons)}"
        )


@dataclass(frozen=True)
class Mismatch:
    """How an output breaks its guarantee."""

    guarantee: Guarantee
    detail: str
    count: int = 0
    """How many elements are wrong."""
    index: tuple[int, ...] = ()
    """The first of them."""

    def __str__(self) -> str:
        return f"{self.guarantee.name}: {self.detail}"


def guarantees(module: ir.Module) -> tuple[Guarantee, ...]:
    """One guarantee for each result, in order, then one for each argument written in place.

    They compare the module with the program that it was optimized from.
    """
    host = HostFunction.find(module)
    if host is None:
        return ()
    with module.context:
        written = _bounds_of_storages(host)
        outputs: list[tuple[Literal["result", "argument"], list[ir.Value]]]
        outputs = [("result", host.results), ("argument", host.arguments)]
        found = []
        for kind, values in outputs:
            for position, value in enumerate(values):
                view = host.view(value)
                if kind == "argument" and (view is None or view.storage not in written):
                    continue
                if view is None or not (bound := written.get(view.storage)):
                    found.append(Guarantee(kind, position))
                    continue
                reasons = tuple(str(cause) for cause in sorted(bound.causes))
                packed = bound.packed and view.format.bits == 8
                found.append(
                    Guarantee(kind, position, bound.tolerance(view.format), reasons, packed)
                )
        return tuple(found)


def _bounds_of_storages(host: HostFunction) -> dict[Storage, Bound]:
    """The bound of every storage that the program writes."""
    kernels = kernels_of(host.module)
    state: dict[Storage, Bound] = {}
    for op in host.ops:
        effects = effects_of(op, kernels)
        views = {i: view for i, value in enumerate(op.operands) if (view := host.view(value))}
        read = {i: state.get(views[i].storage, Bound()) for i in effects.reads if i in views}
        writes = [i for i in effects.writes if i in views]
        if op.name == "fuse.launch":
            launch = Launch(op)
            passed = bounds_written(kernels[launch.kernel_name], read, math.prod(launch.grid))
        else:
            inputs = bounds.union(read.values())
            passed = {i: _through_unknown(inputs, op.operands[i]) for i in writes}
        own = bounds.from_attribute(get_attribute(op, bounds.ATTRIBUTE, []))
        for i in writes:
            before = state.get(views[i].storage, Bound())
            state[views[i].storage] = before | passed.get(i, Bound()) | own.get(i, Bound())
    return state


def _through_unknown(bound: Bound, output: ir.Value) -> Bound:
    format_ = format_of(output.type)
    bound = bound.through("unknown", format_)
    return bound if format_.is_float else bound.through("round", format_)


def compare(
    expected: NDArray[Any], actual: NDArray[Any], guarantee: Guarantee | None = None
) -> Mismatch | None:
    """Check an output of the optimized program against the original's. None means it agrees.

    All NaNs are equal, and so are the two zeros. Without a guarantee the rest must be identical.
    """
    guarantee = guarantee or Guarantee()
    expected, actual = np.asarray(expected), np.asarray(actual)
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return Mismatch(
            guarantee,
            f"expected {expected.dtype}{list(expected.shape)}, "
            f"got {actual.dtype}{list(actual.shape)}",
        )
    bits = f"u{expected.itemsize}"
    wrong = np.atleast_1d(expected.view(bits) != actual.view(bits))
    if not wrong.any():
        return None
    want, got = np.atleast_1d(expected)[wrong], np.atleast_1d(actual)[wrong]
    with np.errstate(all="ignore"):
        still_wrong = (want != got) & ((want == want) | (got == got))
        if not guarantee.exact:
            allowed = guarantee.tolerance * _magnitudes(np.atleast_1d(expected))[wrong]
            near = np.abs(want.astype(np.float64) - got.astype(np.float64)) <= allowed
            still_wrong &= ~(near | _are_neighbours(want, got))
    wrong[wrong.copy()] = still_wrong
    count = int(still_wrong.sum())
    if count <= (math.ceil(_PACKED_SHARE * expected.size) if guarantee.packed else 0):
        return None
    index = tuple(int(i) for i in np.unravel_index(wrong.argmax(), wrong.shape))[: expected.ndim]
    limit = "" if guarantee.exact else f" by more than {guarantee.tolerance:.2g} of their row"
    return Mismatch(
        guarantee,
        f"{count} of {expected.size} elements differ{limit}; at {list(index)} "
        f"expected {expected[index].item()!r}, got {actual[index].item()!r}",
        count,
        index,
    )


def _magnitudes(array: NDArray[Any]) -> NDArray[np.float64]:
    """For each element, the largest finite magnitude of its row."""
    sizes = np.nan_to_num(np.abs(array.astype(np.float64)), nan=0.0, posinf=0.0)
    axis = -1 if array.shape[-1] >= _SHORTEST_ROW else None
    return np.broadcast_to(sizes.max(axis=axis, keepdims=True), array.shape)


def _are_neighbours(first: NDArray[Any], second: NDArray[Any]) -> NDArray[np.bool_]:
    """Whether no value of the type lies between the two."""
    if first.dtype.kind in "biu":
        distance = np.abs(first.astype(np.float64) - second.astype(np.float64))
    else:
        distance = np.abs(_rank(first) - _rank(second))
    neighbours: NDArray[np.bool_] = (distance <= 1) & (first == first) & (second == second)
    return neighbours


def _rank(floats: NDArray[Any]) -> NDArray[np.int64]:
    """Sign and magnitude as one integer, which counts the floats between zero and each."""
    codes = floats.view(f"u{floats.itemsize}").astype(np.uint64)
    if floats.dtype == ml_dtypes.float8_e8m0fnu:
        return codes.astype(np.int64)
    sign = np.uint64(1 << (8 * floats.itemsize - 1))
    magnitude = (codes & (sign - np.uint64(1))).astype(np.int64)
    return np.where(codes & sign, -magnitude, magnitude)
