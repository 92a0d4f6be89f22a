"""The memory of a host function as JAX arrays. A write replaces its storage's array.

A kernel sees only bytes, so a storage may be an array of any shape and type. Each keeps the one
that it last had, and the usual program needs no op beside its custom calls.
"""

from __future__ import annotations

import math
from typing import Any

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp

from opt_fuse.dialects_ext.host import Storage, View
from opt_fuse.dialects_ext.host_ops import contiguous_strides, same_layout
from opt_fuse.dialects_ext.numerics.formats import format_of
from opt_fuse.runtime.xla_calls import is_packed


def spec_of(view: View) -> Any:
    return jax.ShapeDtypeStruct(view.shape, view.format.numpy)


class Buffers:
    def __init__(self) -> None:
        self.arrays: dict[Storage, Any] = {}
        """The contents of each storage that has been written."""
        self.wanted: dict[Storage, Any] = {}
        """The shape and type as which a storage will be read, where its memref does not say."""
        self._turned: dict[Storage, tuple[Any, Any, list[int]]] = {}

    def offer_in_place(self, view: View, array: Any) -> None:
        """Until a storage is written, a launch can ask XLA for its layout, with no transpose."""
        order = _dense_order(view)
        if order and order != sorted(order) and view.end - view.offset == view.storage.bytes:
            self._turned[view.storage] = self.arrays[view.storage], array, order

    def operand(self, storage: Storage, is_written: bool) -> tuple[Any, list[int] | None]:
        """An array, and its axes from slowest to fastest unless it is row-major."""
        then, array, order = self._turned.get(storage, (None, None, None))
        return (
            (array, order)
            if then is self.whole(storage) and not is_written
            else (self.whole(storage), None)
        )

    def spec(self, storage: Storage) -> Any:
        """The shape and type for a new array that holds a storage."""
        if storage in self.arrays:
            return jax.ShapeDtypeStruct(self.arrays[storage].shape, self.arrays[storage].dtype)
        if storage in self.wanted:
            return self.wanted[storage]
        element, shape = format_of(storage.root.type), storage.root.type.shape
        if math.prod(shape) * element.bytes != storage.bytes:
            shape = [storage.bytes // element.bytes]
        dtype = np.dtype(element.numpy)
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:  # JAX's 64-bit types are off.
            shape, dtype = [storage.bytes], np.dtype(np.uint8)
        return jax.ShapeDtypeStruct(tuple(shape), dtype)

    def whole(self, storage: Storage) -> Any:
        if storage not in self.arrays:
            spec = self.spec(storage)
            self.arrays[storage] = jnp.zeros(spec.shape, spec.dtype)
        return self.arrays[storage]

    def read(self, view: View, spec: Any) -> Any:
        """A view's elements. `spec` differs from the view's own only for 4-bit integers."""
        whole = self.whole(view.storage)
        if is_packed(spec.dtype):
            return _flat(whole, spec.dtype)[: math.prod(spec.shape)].reshape(spec.shape)
        if 0 in view.shape:
            return jnp.zeros(spec.shape, spec.dtype)
        if (order := _dense_order(view)) is None:
            return _flat(whole, spec.dtype)[_offsets(view)]
        shape, start = tuple(view.shape[axis] for axis in order), view.offset // view.format.bytes
        if whole.shape != shape or whole.dtype != spec.dtype:
            whole = _flat(whole, spec.dtype)[start : start + math.prod(shape)].reshape(shape)
        return whole.transpose(np.argsort(order))

    def write(self, view: View, value: Any) -> None:
        storage, order = view.storage, _dense_order(view)
        if is_packed(value.dtype):
            self.arrays[storage] = value
        elif order is not None and view.end - view.offset == storage.bytes:
            self.arrays[storage] = value.transpose(order)
        elif 0 not in view.shape:
            flat = _flat(self.whole(storage), value.dtype)
            self.arrays[storage] = flat.at[_offsets(view)].set(value)


def _dense_order(view: View) -> list[int] | None:
    """The axes from slowest to fastest, if the view has no gaps and no repeats."""
    order = list(range(len(view.shape)))
    if not same_layout(view.shape, view.strides, contiguous_strides(view.shape)):
        order.sort(key=lambda axis: -view.strides[axis])
    shape, strides = ([sizes[axis] for axis in order] for sizes in (view.shape, view.strides))
    return order if same_layout(shape, strides, contiguous_strides(shape)) else None


def _offsets(view: View) -> Any:
    steps = (
        lax.broadcasted_iota(int, view.shape, axis) * stride
        for axis, stride in enumerate(view.strides)
    )
    return sum(steps, view.offset // view.format.bytes)


def _flat(array: Any, dtype: Any) -> Any:
    """An array's bytes as a vector of another type, with zeros to fill the last element."""
    flat = array.reshape(-1)
    if array.dtype == dtype:
        return flat
    if is_packed(array.dtype):
        flat = lax.bitcast_convert_type(flat, jnp.uint4)
        flat = lax.bitcast_convert_type(jnp.pad(flat, (0, flat.size % 2)).reshape(-1, 2), np.uint8)
    flat = flat.view(np.uint8)
    if is_packed(dtype):
        return lax.bitcast_convert_type(flat, dtype).reshape(-1)
    return jnp.pad(flat, (0, -flat.size % np.dtype(dtype).itemsize)).view(dtype)
