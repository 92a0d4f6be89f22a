"""What a torch operator does, found without running it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from opt_fuse.dialects_ext.host import span
from opt_fuse.frontends.torch_internals import schema_of, storage_id, undeclared_writes
from opt_fuse.support.caches import BoundedCache
from opt_fuse.support.nesting import leaves, map_leaves

ALLOCATIONS = frozenset(
    ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
)
ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
_PICKY = ("_int_mm", "_scaled_mm")
"""A GPU refuses sizes that their meta kernels take, and callers catch that and go another way."""
_ALWAYS_CONTIGUOUS = ("mm", "addmm", *_PICKY)
_FILLS: dict[str, Callable[[Sequence[Any]], Any]] = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero_"), lambda args: 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda args: 1),
    **dict.fromkeys(("full", "full_like", "fill_"), lambda args: args[1]),
    "new_full": lambda args: args[2],
}


def aten_name(operator: Any) -> str:
    """The operator's name without its overload, or "" if it is not one of torch's own."""
    return str(operator.overloadpacket.__name__) if operator.namespace == "aten" else ""


def fill_value(operator: Any, args: Sequence[Any], dtype: torch.dtype) -> int | float | None:
    """The number with which the operator fills its result, if it is exact in that type."""
    find = _FILLS.get(aten_name(operator))
    value = find(args) if find else None
    if not isinstance(value, int | float) or abs(value) >= 2**63:
        return None
    return value if torch.tensor(value, dtype=torch.float64).to(dtype).item() == value else None


def mutated_tensors(
    operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[torch.Tensor]:
    """The arguments that the operator is known to write."""
    given = _by_name(operator, args, kwargs)
    names = [each.name for each in schema_of(operator).arguments if each.is_write]
    names += undeclared_writes(operator, given)
    return leaves([given.get(name) for name in names], torch.Tensor)


def is_understood(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether all that the operator does is in its schema, which holds only for torch's own."""
    schema = schema_of(operator)
    return (
        operator.namespace in ("aten", "prims")
        # One that neither returns nor writes, such as an assertion, is called for an effect.
        and bool(schema.returns or schema.is_mutable)
        and not undeclared_writes(operator, _by_name(operator, args, kwargs))
    )


def draws_random_numbers(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    # Attention is tagged as random for the sake of its dropout, which inference does not use.
    is_tagged = torch.Tag.nondeterministic_seeded in operator.tags
    return is_tagged and _by_name(operator, args, kwargs).get("dropout_p") != 0


def _by_name(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {each.name: each.default_value for each in schema_of(operator).arguments}
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def with_defaults(
    operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The dispatcher leaves out the arguments that equal their defaults."""
    given = _by_name(operator, args, kwargs)
    names = [each.name for each in schema_of(operator).arguments if not each.kwarg_only]
    return tuple(given.pop(name) for name in names), given


def check_device_takes(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raise now what the GPU's kernel would raise later for these layouts."""
    if aten_name(operator) not in _PICKY or schema_of(operator).is_mutable:
        return
    if (device := args[0].device).type == "cuda":
        key = operator, device, repr(map_leaves(_layout, (args, kwargs)))
        if not _taken.get(key):
            operator(*args, **kwargs)
            _taken.put(key, True)


_taken: BoundedCache[bool] = BoundedCache(1024)


def _attention_result(query: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """A GPU's fused kernels lay the result out as the query is."""
    result: torch.Tensor = ATTENTION(query, *args, **kwargs)
    return torch.empty_like(query) if result.shape == query.shape else result


class MetaRun:
    """An operator run on meta twins of its tensors: the layouts of its results, and no values."""

    def __init__(self, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._tensors = leaves((args, kwargs), torch.Tensor)
        # Another library's meta kernel may depend on anything.
        key = operator, torch.get_default_dtype(), repr(map_leaves(_layout, (args, kwargs)))
        found = _runs.get(key) if operator.namespace == "aten" else None
        if found is None:
            twins, keywords = map_leaves(_twin, (args, kwargs))
            run = _attention_result if operator is ATTENTION else operator
            found = run(*twins, **keywords), leaves((twins, keywords), torch.Tensor)
            _runs.put(key, found)
        self.result, self._twins = found
        self._call = key, operator, args, kwargs

    def use_real_strides(self, device: torch.device) -> None:
        """Only a device's own kernel knows how it lays out a result, as of a convolution.

        Where a tensor is not contiguous, that runs once, on zeros.
        """
        key, operator, args, kwargs = self._call
        outputs = leaves(self.result, torch.Tensor)
        is_plain = all(each.is_contiguous() for each in (*self._twins, *outputs))
        if is_plain or aten_name(operator) in _ALWAYS_CONTIGUOUS or device.type == "meta":
            return
        if any(self.aliased(each) is not None for each in outputs):
            return
        if (strides := _strides.get(place := (key, device, _layout_settings()))) is None:
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                return
            strides = _strides.put(place, _strides_on_zeros(operator, args, kwargs))
        if len(strides) == len(outputs):
            real = dict(zip(map(id, outputs), strides, strict=True))
            self.result = map_leaves(lambda it: _with_strides(it, real.get(id(it))), self.result)

    def aliased(self, result: torch.Tensor) -> torch.Tensor | None:
        """The argument whose memory a result shares."""
        storage = storage_id(result.untyped_storage())
        pairs = zip(self._tensors, self._twins, strict=True)
        return next(
            (it for it, twin in pairs if storage_id(twin.untyped_storage()) == storage), None
        )

    def resized(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """The `out=` arguments that the operator gave another shape, each with its twin."""
        pairs = zip(self._tensors, self._twins, strict=True)
        return [(tensor, twin) for tensor, twin in pairs if tensor.shape != twin.shape]


_runs: BoundedCache[tuple[Any, list[torch.Tensor]]] = BoundedCache(1024)
"""What an operator returned, and the twins that it was given."""
_strides: BoundedCache[list[tuple[torch.Size, tuple[int, ...]]]] = BoundedCache(4096)


def _layout_settings() -> tuple[bool, bool]:
    return torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled


def _strides_on_zeros(
    operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[tuple[torch.Size, tuple[int, ...]]]:
    def zeros(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        memory = torch.zeros(
            span(value.shape, value.stride()) * value.itemsize,
            dtype=torch.uint8,
            device=value.device,
        )
        return memory.view(value.dtype).as_strided(value.shape, value.stride())

    args, kwargs = map_leaves(zeros, (args, kwargs))
    try:
        results = leaves(operator(*args, **kwargs), torch.Tensor)
    except RuntimeError:  # Zeros do not suit it, as for an inverse.
        return []
    return [(each.shape, each.stride()) for each in results]


def _with_strides(twin: Any, real: tuple[torch.Size, tuple[int, ...]] | None) -> Any:
    if real is None or real[0] != twin.shape:
        return twin
    return torch.empty_strided(*real, dtype=twin.dtype, device="meta")


def _layout(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return "tensor", value.dtype, value.shape, value.stride(), value.storage_offset()


def _twin(value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device("meta")
    if not isinstance(value, torch.Tensor):
        return value
    storage = torch.UntypedStorage(value.untyped_storage().nbytes(), device="meta")
    twin = torch.empty(0, dtype=value.dtype, device="meta")
    return twin.set_(storage, value.storage_offset(), value.shape, value.stride())
